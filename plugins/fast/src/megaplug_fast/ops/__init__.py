"""Autograd functions over the kernels. The tests hold each to a plain reference."""
