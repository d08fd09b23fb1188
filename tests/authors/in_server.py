"""Runs in the server that has Bridge imported already."""

import os
import site
import sys
from pathlib import Path

from core_hooks.testing import server


def answer(folder):
    server.answer(Path(folder))


def command(words, directory, packages):
    """`megaplug WORDS`, with the packages of another environment added."""
    site.addsitedir(packages)
    os.chdir(directory)
    assert sys.modules["__main__"].command({"words": words}) == 0
