"""Replay the decoder's fused layers from CUDA graphs.

The first micro-batch runs the real Python of all layers, forward and backward, while the stream is captured. Wherever
the samples decide a shape, the graph is cut, and a step in Python is put between the two parts. The result is a *tape*
of graphs and steps. Later micro-batches only play the tape, without Megatron's modules and mostly without autograd.

The graphs are captured in the order in which they are replayed. So their pool reuses memory as the eager pass would.
"""
