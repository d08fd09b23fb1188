"""Speedups for megaplug. They are reached by name; nothing here is public."""
