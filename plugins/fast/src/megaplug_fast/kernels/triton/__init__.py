"""Kernels in Triton, which also run in its interpreter on a CPU."""
