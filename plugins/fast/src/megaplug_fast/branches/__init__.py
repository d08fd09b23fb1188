"""The fused branches, each written once for both of Core's models, and the parts that they are made of.

They compute on the parameters that Megatron built.
"""
