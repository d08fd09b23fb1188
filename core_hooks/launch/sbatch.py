"""Write the Slurm batch script of a run: one task a GPU, each of them `megaplug` as a rank."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from core_hooks.api.errors import MegaplugError
from core_hooks.api.machine import Hardware
from core_hooks.compiling.caches import CACHES

_WORD = re.compile(r"[\w.,:@+/-]+", re.ASCII)
_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", re.ASCII)

_CACHE_FOLDERS = {
    "HF_HOME": "huggingface",
    **{cache.variable: f"megaplug/kernels/{name}" for name, cache in CACHES.items()},
}
"""Under XDG_CACHE_HOME, unless the variable is set."""

_WAIT = """\
# Slurm warns this shell before the time limit. The ranks then save, and end with status 143.
warned=
trap 'warned=1 signalled=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
trap 'signalled=1; scancel --signal=TERM "$SLURM_JOB_ID"' TERM
{srun} &
step=$! signalled=1
while [[ $signalled ]]; do  # a signal ends the wait, but not the step
    signalled=
    wait "$step"
    status=$?
done
"""
_REQUEUE = """\
if [[ $warned && $status -ne 0 ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
"""


@dataclass(frozen=True, kw_only=True)
class Slurm:
    """What to ask Slurm for, as the flags of `megaplug sbatch`."""

    nodes: int | None = None
    gpus_per_node: int | None = None
    time: str = "04:00:00"
    account: str | None = None
    partition: str | None = None
    container: str | None = None
    mounts: Sequence[str] = ()
    requeue: bool = False
    save_minutes: int = 5


def write_script(words: Sequence[str], slurm: Slurm, *, name: str, out: Path, hardware: Hardware) -> str:
    """`words` follow `megaplug`.

    Free text goes only into shell words, quoted. Directives, which no shell reads, take only plain words.
    """
    slurm = _sized(slurm, hardware)
    program = ["megaplug"] if slurm.container else [sys.executable, "-P", "-m", "core_hooks"]
    command = [*program, *words, f"--out={out}"]
    if min(slurm.nodes or 0, slurm.gpus_per_node or 0, slurm.save_minutes) < 1:
        raise MegaplugError("--nodes, --gpus-per-node and --save-minutes must each be at least 1.")
    if _minutes(slurm.time) <= slurm.save_minutes + 1:  # Slurm may signal a minute early
        raise MegaplugError(f"--time {slurm.time} leaves nothing beyond --save-minutes {slurm.save_minutes}. Raise it.")
    directives = {
        "job-name": re.sub(r"[^\w.-]", "_", name, flags=re.ASCII),
        "nodes": slurm.nodes,
        "ntasks-per-node": slurm.gpus_per_node,
        "gpus-per-node": slurm.gpus_per_node,
        "time": slurm.time,
        "account": slurm.account,
        "partition": slurm.partition,
        "signal": f"B:USR1@{slurm.save_minutes * 60}",
        "open-mode": "append",
    }
    lines = ["#!/bin/bash"]
    for flag, value in directives.items():
        if value is not None:
            if not _WORD.fullmatch(str(value)):
                raise MegaplugError(f"--{flag} {value!r} is no name that Slurm takes. Use letters, digits and ._-")
            lines.append(f"#SBATCH --{flag}={value}")
    lines += ["#SBATCH --exclusive", "#SBATCH --mem=0", f"#SBATCH --{'requeue' if slurm.requeue else 'no-requeue'}"]
    lines += ["", f"cd {shlex.quote(str(Path.cwd()))} || exit", f"mkdir -p {shlex.quote(str(out))} || exit", ""]
    caches = _caches() if slurm.container else {}
    if caches:
        lines.append("# A container forgets its own files, so models, packs and compiled kernels are kept outside.")
        lines += [f"export {name}={shlex.quote(str(path))}" for name, path in caches.items()]
        lines += ["mkdir -p " + " ".join(f'"${name}"' for name in caches) + " || exit", ""]
    options = shlex.join(["srun", "--kill-on-bad-exit=1", *_container(slurm, out, caches)])
    wait = _WAIT.format(srun=f"{options} \\\n    {shlex.join(command)}")
    return "\n".join([*lines, wait + (_REQUEUE if slurm.requeue else "") + 'exit "$status"', ""])


def _sized(slurm: Slurm, hardware: Hardware) -> Slurm:
    """By default, the recipe's own number of GPUs, on nodes of the usual size."""
    each = slurm.gpus_per_node
    if each is None:
        each = min(hardware.count, 4 if hardware.name.startswith("gb") else 8)
    nodes = -(-hardware.count // max(1, each)) if slurm.nodes is None else slurm.nodes
    return replace(slurm, nodes=nodes, gpus_per_node=each)


def _caches() -> dict[str, Path]:
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    caches = {"XDG_CACHE_HOME": home} | {name: home / folder for name, folder in _CACHE_FOLDERS.items()}
    caches |= {name: Path(path) for name in (*caches, "HF_HUB_CACHE") if (path := os.environ.get(name))}
    return {name: path.expanduser().absolute() for name, path in caches.items()}


def _container(slurm: Slurm, out: Path, caches: dict[str, Path]) -> list[str]:
    """The options of Pyxis, Slurm's plugin for NVIDIA's containers."""
    if not slurm.container:
        if slurm.mounts:
            raise MegaplugError("--mount has no effect without --container. Name an image, or drop it.")
        return []
    own: list[str] = []
    for folder in (Path.cwd(), out, *caches.values()):
        if not any(map(folder.is_relative_to, own)):
            own.append(str(folder))
    for path in [*own, *slurm.mounts]:
        if "," in path or (path in own and ":" in path):
            raise MegaplugError(f"Pyxis cannot mount {path}, since it splits at commas and colons. Rename the folder.")
    mounts = ",".join(path if ":" in path else f"{path}:{path}" for path in [*own, *slurm.mounts])
    options = {"image": slurm.container, "mounts": mounts, "workdir": own[0], "env": ",".join(caches)}
    return [f"--container-{name}={value}" for name, value in options.items()]


def _minutes(time: str) -> float:
    if not (found := _TIME.fullmatch(time)):
        raise MegaplugError(f"--time {time!r} is no Slurm time. Write MINUTES, HH:MM:SS or DAYS-HH:MM:SS.")
    days, first, second, third = (int(part or 0) for part in found.groups())
    return days * 1440 + first * 60 + second + third / 60 if found[1] or found[4] else first + second / 60
