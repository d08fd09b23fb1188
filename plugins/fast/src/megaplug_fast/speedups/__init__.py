"""A file for each speedup: when it can run, its memory, and what puts it in. None imports torch."""
