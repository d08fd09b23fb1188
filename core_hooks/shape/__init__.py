"""Describe the layers, linear layers, norms, vocabulary and pipeline stages of a model from its config."""
