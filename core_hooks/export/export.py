"""The launcher's side of an export: the folder appears whole, or not at all."""

import shutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from core_hooks.api.errors import MegaplugError
from core_hooks.export.request import Request
from core_hooks.launch.launcher import ask_worker
from core_hooks.plan import Plan
from core_hooks.runs.folder import locked
from core_hooks.runs.lost_plugins import naming_lost_plugins


def export(
    run: str | Path,
    *,
    out: str | Path,
    step: int | str = "latest",
    adapter: bool | Literal["vllm"] = False,
    dtype: str | None = None,
    base: str | None = None,
    disable: Sequence[str] = (),
    plugins: Sequence[str | Path] = (),
) -> dict[str, Any]:
    """Write a checkpoint of the run folder `run` as the Hugging Face folder `out`, and say what it holds.

    `adapter="vllm"` writes the adapter under the names that vLLM looks for.
    """
    run, out = (Path(each).expanduser().resolve() for each in (run, out))
    request = Request.create(run, out, step, adapter=adapter, dtype=dtype, base=base)
    plan = Plan("", [], disable=list(disable), plugin_files=[str(file) for file in plugins])
    staging = out.with_name(f".{out.name}.exporting")
    folder = staging / "model"
    try:
        staging.mkdir(parents=True, exist_ok=True)
        with locked(staging, "--out"), naming_lost_plugins(run, disable, plugins):
            try:
                shutil.rmtree(folder, ignore_errors=True)  # what a killed export left
                folder.mkdir()
                result = ask_worker(plan, "export", request=asdict(request), folder=str(folder))
                out.mkdir(exist_ok=True)
                for file in sorted(folder.iterdir(), key=lambda file: file.name.endswith("config.json")):
                    shutil.move(file, out)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise MegaplugError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from error
    return result
