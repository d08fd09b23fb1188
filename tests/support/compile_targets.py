"""Functions for compile jobs to call. Each notes its run in the file that DIARY names."""

import os
import time
from pathlib import Path


def note(word):
    with Path(os.environ["DIARY"]).open("a") as diary:
        diary.write(f"{word}\n")


def work(word, seconds=0.0):
    time.sleep(seconds)
    note(word)


def meet(word, other):
    """Ends only if the `other` job runs at the same time."""
    note(word)
    for _ in range(400):
        if other in Path(os.environ["DIARY"]).read_text():
            return
        time.sleep(0.02)
    raise TimeoutError(other)


def fail():
    note("failed")
    raise RuntimeError("no such tile")


def linger():
    note(os.getpid())
    time.sleep(60)
