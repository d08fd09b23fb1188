"""The speedups that act around the layers: on the batch, the loss and the optimizer."""
