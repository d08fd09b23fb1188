"""The checks. Each returns if the plugin passes, and raises `ConformanceError` with the cause if not."""

import contextlib
import json
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

from core_hooks.api.errors import MegaplugError
from core_hooks.api.records import AttentionBackend, Speedup
from core_hooks.request.request import Request
from core_hooks.testing import compare
from core_hooks.testing.session import PLATFORM, ConformanceError, Session

type Files = Sequence[str | Path]


class Conformance:
    """Runs the real Bridge on the platform named "cpu", in a server process that the first check starts.

    `overrides` and `plugins` are those of `megaplug run`. A recipe of any size will do for the checks of
    components, which shrink its model as `megaplug rehearse` does. `timeout` is in seconds for each run.
    """

    def __init__(self, *, timeout: int = 600) -> None:
        self._session = Session(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._session.close()

    def check_imports(self, plugin: str | Path) -> None:
        """The plugin, by name or file, loads, imports no heavy package in doing so, and has each `lazy` target."""
        command = [sys.executable, "-P", "-m", "core_hooks.testing.imports", str(plugin)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if problem := done.stderr[-2000:] if done.returncode else json.loads(done.stdout.splitlines()[-1]):
            raise ConformanceError(problem)

    def check_recipe(self, recipe: str, overrides: Sequence[str] = (), *, plugins: Files = ()) -> dict[str, Any]:
        """Bridge resolves it for its own hardware, and its profile keeps its contract. Returns what `show` does."""
        return self._session.ask("runs:show", _request(recipe, overrides, plugins))

    def check_dataset(self, recipe: str, overrides: Sequence[str] = (), *, plugins: Files = ()) -> None:
        """The recipe's rows depend on their index alone, and survive pickling."""
        request = _request(recipe, overrides, plugins, platform=PLATFORM)
        first, second = (self._session.ask("data:read", request, seed=seed, backwards=bool(seed)) for seed in (0, 1))
        _require(f"The dataset of {recipe} does not conform", compare.readings(first, second))

    def check_attention(
        self,
        recipe: str,
        kind: str,
        name: str,
        overrides: Sequence[str] = (),
        *,
        reference: str = "reference",
        plugins: Files = (),
    ) -> None:
        """The backend gives the reference's losses and gradients, and no sample of a packed row affects another."""
        slot = f"attention.{kind}"
        ours, theirs = (_toy_request(recipe, overrides, plugins, **{slot: each}) for each in (name, reference))
        packed = ours.catalog.find(AttentionBackend, name, f"{kind} attention backend", kind).record.packed
        measured = self._session.ask("model:attention", ours, slot=slot, packed=packed)
        if not (leak := measured.pop("leak", 0.0)) <= compare.LOSS:
            raise ConformanceError(
                f"{slot}={name} leaks across the samples of a packed row: other tokens in one sample move a loss in "
                f"another by {leak:.1e}. Keep to the boundaries in packed_seq_params, or declare packed=False."
            )
        expected = self._session.reference("model:attention", theirs, slot=slot, packed=False)["separate samples"]
        for layout, each in measured.items():
            _require(f"{slot}={name} differs from {reference}", compare.measurements(each, expected, f"on {layout}"))

    def check_dispatcher(self, recipe: str, name: str, overrides: Sequence[str] = (), *, plugins: Files = ()) -> None:
        """With the experts on two ranks, the dispatcher gives all-to-all's losses and gradients on both."""
        ours, theirs = (
            _toy_request(recipe, overrides, plugins, dispatcher=each) for each in (name, "builtin:alltoall")
        )
        ranks = self._session.ask("model:dispatcher", ours)
        for rank, expected in enumerate(self._session.reference("model:dispatcher", theirs)):
            differences = compare.measurements(ranks[rank], expected, f"on rank {rank}")
            _require(f"dispatcher={name} differs from alltoall", differences)

    def check_speedup(self, recipe: str, name: str, overrides: Sequence[str] = (), *, plugins: Files = ()) -> None:
        """Three steps with the speedup, and those it needs, give the losses and gradient norms of three without."""
        plain, names = _toy_request(recipe, overrides, plugins, speedups="none"), [name]
        for each in names:
            with contextlib.suppress(MegaplugError):  # the run names what is missing
                names += [one for one in plain.catalog.find(Speedup, each, "speedup").record.needs if one not in names]
        fast = _toy_request(recipe, overrides, plugins, speedups=json.dumps(names))
        ours = self._session.ask("runs:toy_metrics", fast, steps=3, speedup=name)
        theirs = self._session.reference("runs:toy_metrics", plain, steps=3, speedup=None)
        _require(f"The speedup {name} changes training", compare.steps(ours, theirs))

    def check_objective(self, recipe: str, name: str, overrides: Sequence[str] = (), *, plugins: Files = ()) -> None:
        """Its loss and metrics for two micro-batches are the sums of those for each, and a toy trains with it."""
        request = _toy_request(recipe, overrides, plugins, objective=name)
        _require(f"objective={name} does not conform", self._session.ask("plugged:objective", request))

    def check_callback(self, recipe: str, name: str, overrides: Sequence[str] = (), *, plugins: Files = ()) -> None:
        """A toy that is resumed half-way logs what an unbroken one does, and stops where that does."""
        request = _toy_request(recipe, overrides, plugins, callbacks=json.dumps([name]))
        _require(f"The callback {name} does not conform", self._session.ask("plugged:callback", request))

    def check_hardware(
        self, recipe: str, on: str, overrides: Sequence[str] = (), *, plugins: Files = ()
    ) -> dict[str, Any]:
        """The recipe passes `check` on that hardware, such as "l40s:4". Returns what `check` does."""
        report = self._session.ask("runs:check", _request(recipe, overrides, plugins), on=on)
        _require(f"{recipe} does not run on {on}", (problem.rstrip(".") for problem in report["problems"]))
        return report

    def train(self, recipe: str, overrides: Sequence[str] = (), *, plugins: Files = ()) -> list[dict[str, Any]]:
        """Train the recipe at its full size in a temporary folder, and return each step's line of metrics.jsonl."""
        named = any(each.startswith("platform=") for each in overrides)
        request = _request(recipe, overrides, plugins, **{} if named else {"platform": PLATFORM})
        return self._session.ask("runs:metrics", request)


def _request(recipe: str, overrides: Sequence[str], plugins: Files, **choices: str) -> Request:
    """The check's own `choices` replace the caller's."""
    if isinstance(overrides, str) or isinstance(plugins, str | Path):
        raise MegaplugError("overrides and plugins are lists, as in ['train.train_iters=2'].")
    kept = [each for each in overrides if each.partition("=")[0] not in choices]
    return Request.create(recipe, [*kept, *(f"{key}={name}" for key, name in choices.items())], plugins=plugins)


def _toy_request(recipe: str, overrides: Sequence[str], plugins: Files, **choices: str) -> Request:
    """A speedup could bypass the component under test."""
    return _request(recipe, overrides, plugins, **{"platform": PLATFORM, "speedups": "none", **choices})


def _require(heading: str, problems: Iterable[str]) -> None:
    if found := list(problems):
        raise ConformanceError(f"{heading}: {'; '.join(found)}.")
