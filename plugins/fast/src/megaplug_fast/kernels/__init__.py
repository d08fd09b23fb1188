"""Differentiable operations on [tokens, features] tensors. They compute in FP32 and store in the type of the input."""
