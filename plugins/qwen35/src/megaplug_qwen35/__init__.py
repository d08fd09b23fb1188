"""Qwen3.5 for megaplug. Its public interface is the names that `plugin.py` declares."""
