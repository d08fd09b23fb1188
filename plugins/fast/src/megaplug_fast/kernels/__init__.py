"""Kernels and their launchers. Nothing here knows autograd or Megatron."""
