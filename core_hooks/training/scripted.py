"""Give a plain script's model the corrections that its run began with, and record those in its checkpoints.

A script has no manifest, so only the checkpoint that Bridge resumes can say when the run began.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from weakref import WeakSet

from core_hooks import upstream
from core_hooks.api.types import Chunk, Config
from core_hooks.runs.migrations import Manifest, first_release, predates_tied_head_fix
from core_hooks.runs.provenance import Provenance, loaded_checkpoint, manifest_of_checkpoint
from core_hooks.training.corrections import correct_model
from core_hooks.training.vocabulary import fitting_vocabulary
from core_hooks.upstream.tied_head import adapting_tied_head_once
from core_hooks.upstream.vocabulary import around_setup

_RUN_PATCHES = contextlib.ExitStack()
"""These last from the building of a model until Bridge sets up the next one."""

_IN_SETUP: list[Config] = []
"""This holds the config that Bridge is setting up, which may be a copy of the one that the script gave us."""

_CORRECTED: WeakSet[Chunk] = WeakSet()
"""A script that calls both `load_recipe` and `apply_speedups` brings each model here twice."""


@cache
def follow_setups() -> None:
    """Take note of every config that Bridge sets up in this process from now on."""
    around_setup(_setting_up).__enter__()


@cache
def fit_vocabulary_in_scripts() -> None:
    """Apply `fitting_vocabulary` to every model that Bridge sets up in this process from now on."""
    around_setup(lambda config: fitting_vocabulary(config, _resumed_run(config))).__enter__()


def correct_script_model(config: Config, chunks: list[Chunk], print_notices: Callable[[Sequence[str]], None]) -> None:
    if chunks[0] in _CORRECTED:
        return
    _CORRECTED.add(chunks[0])
    config = _IN_SETUP[-1] if _IN_SETUP else config
    earlier = _resumed_run(config)
    if warning := correct_model(config, earlier, chunks):
        print_notices([warning])
    if config.peft and not predates_tied_head_fix(earlier):
        _RUN_PATCHES.enter_context(adapting_tied_head_once())
    _RUN_PATCHES.enter_context(upstream.before_committing(Provenance(first_release(earlier)).write))


@contextlib.contextmanager
def _setting_up(config: Config) -> Iterator[None]:
    _RUN_PATCHES.close()
    _IN_SETUP.append(config)
    try:
        yield
    finally:
        _IN_SETUP.pop()


def _resumed_run(config: Config) -> Manifest | None:
    """Under PEFT, Bridge resumes a checkpoint in `load` whatever `finetune` says."""
    folder = loaded_checkpoint(config.checkpoint)
    is_resumed = config.peft or not config.checkpoint.finetune
    return manifest_of_checkpoint(folder) if folder and is_resumed else None
