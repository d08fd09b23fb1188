"""The part of Transformer Engine's public API that Megatron trains with, in plain torch.

Core's own wrappers subclass these, so layer specs, parameter names, sharding and Bridge's weight
mappings are the ones that a GPU run uses.
"""
