"""On a card that was not tested, compare each fused branch with Megatron's once, and remember the verdict.

All ranks of a pipeline stage reach a branch together, and take one verdict. No branch communicates between stages.
"""

import contextlib
import hashlib
import importlib.metadata
import itertools
import json
import math
import traceback
import uuid
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from core_hooks import MegaplugError, own_cache_folder
from megaplug_fast import upstream
from megaplug_fast.branches import mamba
from megaplug_fast.branches.moe import Moe
from megaplug_fast.install.comparison import Comparison, Outcome
from megaplug_fast.kernels.triton import cards
from megaplug_fast.ops.storage import stored

_TESTED_CAPABILITY = (9, 0)
_FORMAT = 1
_PACKAGES = ("megaplug-fast", "torch", "triton", "pytorch-triton", "transformer-engine", "megatron-core")
_WAIT = timedelta(hours=1)
_WAIT_AFTER_ERROR = timedelta(minutes=5)
"""A rank whose branch raised waits this long for the others, which may be waiting for it in a collective."""


class Verdict(NamedTuple):
    """With neither reason, the branch passed or needed no comparison."""

    failure: str = ""
    """Why the fused branch is turned off."""
    obstacle: str = ""
    """Why the comparison could not be made. The fused branch then runs, and the next run tries again."""


class _StoppedError(Exception):
    """A side raised on some rank. The argument is the `Verdict`."""


_VERDICTS: dict[Path, Verdict] = {}
"""Layers of the same shapes and settings share a verdict."""
_ROUNDS = itertools.count()


def verdict_on(speedup: str, comparison: Comparison) -> Verdict:
    card = cards.card_of(comparison.hidden_states.device)
    if card.capability == _TESTED_CAPABILITY:
        return Verdict()
    check = _Check(speedup, card, comparison)
    if check.file not in _VERDICTS:
        _VERDICTS[check.file] = check.decide()
    verdict = _VERDICTS[check.file]
    if verdict.failure and (remedy := _remedy_without_fallback(comparison)):
        raise MegaplugError(f"{speedup} cannot run: {verdict.failure}. {remedy} {_how_to_repeat()}")
    return verdict


def notice(speedup: str, verdict: Verdict) -> str | None:
    if verdict.failure:
        return f"Running without {speedup}: {verdict.failure}. {_how_to_repeat()}"
    return f"{speedup} runs unchecked: {verdict.obstacle}." if verdict.obstacle else None


def _how_to_repeat() -> str:
    return f"To compare again, delete {own_cache_folder('checks')}."


def _remedy_without_fallback(comparison: Comparison) -> str | None:
    """Say what to change, if Megatron's own branch cannot take over in this run."""
    if any(map(stored, comparison.parameters.values())):
        return "Megatron's own layers cannot read weights that are stored quantized, so set base_weights=none."
    if comparison.branch_class is Moe and "forward" in vars(comparison.layer.mlp.router):
        return "merged_rows would still use its router, so add speedups=-merged_rows."
    return None


class _Check:
    def __init__(self, speedup: str, card: cards.Card, comparison: Comparison) -> None:
        self._speedup = speedup
        self._card = card
        self._comparison = comparison
        key = json.dumps([_FORMAT, card, _versions(), _settings(comparison)])
        self.file = own_cache_folder("checks") / f"{speedup}-{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"

    def decide(self) -> Verdict:
        # Each node may have a cache of its own. One rank that remembers nothing makes all of them compare.
        remembered = self._exchange(self._recall())
        if any(remembered) or None not in remembered:
            return Verdict(failure=next(filter(None, remembered), ""))
        try:
            return self._compare()
        except _StoppedError as stopped:
            return stopped.args[0]
        finally:
            torch.cuda.empty_cache()

    def _compare(self) -> Verdict:
        comparison = self._comparison
        if comparison.branch_class is Moe:
            wanted = self._run(fused=False, backward=False)
            comparison.leave_out_rerouted_tokens(self._run(fused=True, backward=False), wanted)
        wanted = self._run(fused=False)
        differences = comparison.differences(self._run(fused=True), wanted)
        verdict = Verdict()
        if not all(tensor.isfinite().all() for tensor in wanted.tensors.values()):
            verdict = Verdict(obstacle="Megatron's own branch gave numbers that are not finite")
        elif excessive := next((each for each in differences if not each.size <= each.limit), None):
            amount = f"by {excessive.size:.0%}" if math.isfinite(excessive.size) else "and is not finite"
            verdict = Verdict(failure=f"on {self._card.name}, {excessive.name} differs from Megatron's {amount}")
        verdict = self._agree(verdict)
        if not verdict.obstacle:
            self._remember(verdict, {name: [size, limit] for name, size, limit in differences if math.isfinite(size)})
        return verdict

    def _run(self, fused: bool, backward: bool = True) -> Outcome:
        """Run one side. If it raises on any rank, stop on all."""
        verdict = Verdict()
        try:
            outcome = self._comparison.run(fused, backward)
        except Exception as error:  # noqa: BLE001 - Compilers and drivers raise errors of any class.
            traceback.print_exc()
            cause = " ".join([type(error).__name__, *str(error).strip().splitlines()[-1:]])[:160].rstrip(".")
            if fused and not isinstance(error, torch.OutOfMemoryError):
                verdict = Verdict(failure=f"on {self._card.name}, it raised {cause}")
                # This process may not survive, so the next run must know already.
                self._remember(verdict, {})
            else:
                verdict = Verdict(obstacle=f"its comparison with Megatron's branch raised {cause}")
        try:
            agreed = self._agree(verdict, _WAIT_AFTER_ERROR if any(verdict) else _WAIT)
        except torch.distributed.DistError as error:
            if not any(verdict):
                raise
            remedy = "Run again to go on without it." if verdict.failure else f"Add speedups=-{self._speedup}."
            raise MegaplugError(f"{self._speedup} failed on some ranks only: {''.join(verdict)}. {remedy}") from error
        if any(agreed):
            raise _StoppedError(agreed)
        return outcome

    def _agree(self, verdict: Verdict, timeout: timedelta = _WAIT) -> Verdict:
        """Return the first failure of any rank, or else the first obstacle."""
        verdicts = [Verdict(*each) for each in self._exchange(verdict, timeout)]
        return max(verdicts, key=lambda each: (bool(each.failure), bool(each.obstacle)))

    def _exchange(self, value: Any, timeout: timedelta = _WAIT) -> list[Any]:
        """Return each rank's value. It goes through the group's store, so it cannot be taken for another collective."""
        group = self._comparison.chunk.pg_collection.tp_dp_cp
        if group.size() == 1:
            return [value]
        store = group.get_group_store()
        prefix = f"megaplug_fast/first_run/{next(_ROUNDS)}"
        keys = [f"{prefix}/{rank}" for rank in torch.distributed.get_process_group_ranks(group)]
        store.set(keys[group.rank()], json.dumps(value))
        store.wait(keys, timeout)
        return [json.loads(store.get(key)) for key in keys]

    def _recall(self) -> str | None:
        """Return the failure that was stored, which is empty for a pass. An unreadable file counts as none."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads(self.file.read_text())
            if record["format"] == _FORMAT and isinstance(record["failure"], str):
                return record["failure"]
        return None

    def _remember(self, verdict: Verdict, differences: dict[str, list[float]]) -> None:
        record = {"format": _FORMAT, "failure": verdict.failure, "card": self._card.name, "versions": _versions()}
        partial = self.file.with_suffix(f".{uuid.uuid4().hex}")
        # Without the file, the next run only compares again.
        with contextlib.suppress(OSError):
            partial.write_text(json.dumps(record | {"differences_and_limits": differences}, indent=1))
            partial.replace(self.file)


@cache
def _versions() -> dict[str, str | None]:
    versions = {"cuda": torch.version.cuda}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _settings(comparison: Comparison) -> dict[str, Any]:
    """Return all that may change which kernels a branch launches, or how they compile."""
    config = comparison.layer.config
    plain_fields = {name: each for name, each in sorted(vars(config).items()) if isinstance(each, int | float | str)}
    return {
        "config": plain_fields,
        "activation": getattr(config.activation_func, "__name__", None),
        "parameters": [
            [
                name,
                each.shape,
                str(getattr(each, "main_grad", each).dtype),
                each.requires_grad,
                type(stored(each)).__name__,
            ]
            for name, each in comparison.parameters.items()
        ],
        "dropouts": [each.p for each in comparison.modules.values() if isinstance(each, torch.nn.Dropout)],
        "fp8": upstream.fp8_is_on(),
        "packed": comparison.inputs.packed_seq_params is not None,
        "fused_scan": mamba.has_fused_scan(comparison.chunk),
    }
