"""Nemotron 3 Nano for megaplug. Its public interface is the names that `plugin.py` declares."""
