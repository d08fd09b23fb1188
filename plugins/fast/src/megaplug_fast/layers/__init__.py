"""Replacements for the `forward` of a whole layer, on the parameters that Core built."""
