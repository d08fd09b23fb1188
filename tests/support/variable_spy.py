"""A plugin whose speedup writes what the variable EARLY was when this rank loaded its plugins, before Megatron."""

import os
from pathlib import Path

from core_hooks import Speedup, hookimpl


@hookimpl
def megaplug_speedups():
    seen = os.environ.get("EARLY", "unset")
    yield Speedup(
        name="variable_spy",
        install=lambda chunk: Path(os.environ["SPY_OUT"], f"{os.environ['RANK']}.seen").write_text(seen),
    )
