__version__ = "0.2.1"

HOOK_VERSION = 2
"""Rises when a hook, or a field of a record, is added. None is ever removed or given another meaning."""
