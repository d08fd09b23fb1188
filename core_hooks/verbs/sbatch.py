"""`megaplug sbatch`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from core_hooks.api.errors import MegaplugError
from core_hooks.api.secrets import hide_secrets
from core_hooks.launch.sbatch import Slurm, write_script
from core_hooks.request.request import Request
from core_hooks.verbs.options import Options


def sbatch(
    recipe: str,
    overrides: Sequence[str] = (),
    *,
    out: str | Path,
    slurm: Slurm | None = None,
    ignore_memory: bool = False,
    allow_changes: bool = False,
    **options: Unpack[Options],
) -> str:
    """The Slurm batch script that does `run` from the present directory. Nothing is submitted."""
    request = Request.create(recipe, overrides, out=out, **options)
    if request.nproc:
        raise MegaplugError("Slurm starts the ranks, so --nproc would not hold. Use --nodes and --gpus-per-node.")
    if secret := next(
        (shown for word, shown in zip(overrides, hide_secrets(overrides), strict=True) if shown != word), ""
    ):
        raise MegaplugError(
            f"{secret} would put a secret into the script, which Slurm stores. Export it as a variable in the shell "
            "that runs sbatch, or move it to a YAML file and give that as --config."
        )
    flags = {"--ignore-memory": ignore_memory, "--allow-changes": allow_changes}
    words = [*overrides, *(flag for flag, is_given in flags.items() if is_given)]
    words += [f"--config={file}" for file in filter(None, [options.get("config")])]
    words += [f"--plugin={file}" for file in request.plugin_files] + [f"--disable={name}" for name in request.disable]
    return write_script(request, words, slurm or Slurm())
