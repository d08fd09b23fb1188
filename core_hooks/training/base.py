"""Record the checksums of a run's base model while Bridge loads it. On a resume, check it against them."""

import contextlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from core_hooks import upstream
from core_hooks.api.errors import MegaplugError
from core_hooks.plan.pinned_base import adapted_checkpoint, hf_base, pin_check, tokenizer_folder
from core_hooks.plan.plan import Plan
from core_hooks.plan.starting_adapter import starting_adapter
from core_hooks.runs.pin import (
    CONFIG_FILES,
    TOKENIZER_FILES,
    Pin,
    PinCheck,
    adapter_pin_check,
    checkpoint_checksum,
    file_checksums,
    tensor_checksum,
)
from core_hooks.runs.provenance import Provenance, loaded_checkpoint
from core_hooks.training.collectives import gather
from core_hooks.training.integrity import compute_checksums_on_all_ranks
from core_hooks.weights.folder import WeightFolder


class BasePinning:
    """Every rank has one. A tensor is hashed while Bridge loads it, so that no weight is read from disk twice."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._folder = hf_base(plan.config)
        self._resume_check = pin_check(plan.folder) if plan.start.earlier else None
        self._check = self._resume_check or _loaded_adapter_check(plan)
        self._checksums: dict[str, str] = {}
        self._weights: WeightFolder | None = None

    @contextlib.contextmanager
    def during_setup(self) -> Iterator[None]:
        """Enter this before Bridge's setup."""
        with (
            upstream.reading_hf_weights(self._open),
            upstream.around_hf_load(self._hashing_in_background),
            upstream.after_setup(lambda *unused: self._write_or_check_pin()),
        ):
            yield

    def _hashing_in_background(self) -> contextlib.AbstractContextManager[None]:
        if self._folder is None:
            return contextlib.nullcontext()
        return self._open(self._folder.resolve()).checking_in_background()

    def _open(self, path: Path) -> WeightFolder:
        dtype = self._plan.config.model.params_dtype
        if self._folder is None or not path.samefile(self._folder):
            return WeightFolder(path, dtype)
        if self._weights is None:
            self._weights = WeightFolder(path, dtype, partial(self._hash_and_check, path))
        return self._weights

    def _hash_and_check(self, path: Path, name: str, tensor: Tensor) -> None:
        if name in self._checksums:
            return
        self._checksums[name] = tensor_checksum(tensor)
        if self._check:
            self._check.tensor(path, name, self._checksums[name])

    def _write_or_check_pin(self) -> None:
        """Only an adapted Megatron checkpoint is checked here, since tensors were checked as they were read."""
        adapted = adapted_checkpoint(self._plan.config)
        checkpoint = {}
        if adapted:
            checkpoint[str(adapted.absolute())] = checkpoint_checksum(adapted, compute_checksums_on_all_ranks)
        if self._check:
            for path, checksum in checkpoint.items():
                self._check.checkpoint(path, checksum)
        if self._resume_check:
            return
        tensors = self._all_tensor_checksums()
        if torch.distributed.get_rank() == 0:
            tokenizer = tokenizer_folder(self._plan.config)
            Pin(
                config=file_checksums(self._folder, CONFIG_FILES) if self._folder else {},
                tokenizer=file_checksums(tokenizer, TOKENIZER_FILES) if tokenizer else {},
                tensors=tensors,
                checkpoint=checkpoint,
            ).write(self._plan.folder)

    def _all_tensor_checksums(self) -> dict[str, str]:
        """An export also copies tensors that no rank loaded, such as a vision tower. Each rank hashes some of those."""
        if self._folder is None:
            return {}
        loaded = self._merge_across_ranks(self._checksums)
        weights = WeightFolder(self._folder)
        unread = sorted(weights.stored.keys() - loaded.keys())
        shard = unread[torch.distributed.get_rank() :: torch.distributed.get_world_size()]
        shard_checksums = {name: tensor_checksum(weights.read_stored(name)) for name in shard}
        return loaded | self._merge_across_ranks(shard_checksums)

    def _merge_across_ranks(self, local_checksums: dict[str, str]) -> dict[str, str]:
        merged: dict[str, str] = {}
        for rank, rank_checksums in enumerate(gather(local_checksums)):
            for name, checksum in rank_checksums.items():
                if merged.setdefault(name, checksum) != checksum:
                    raise MegaplugError(
                        f"Rank {rank} read another {name} from {self._folder} than an earlier rank did. "
                        "Give every node the same copy of the model."
                    )
        return merged


def _loaded_adapter_check(plan: Plan) -> PinCheck | None:
    """An adapter fits only the weights that its run began with. Its checkpoint or its export carries their pin."""
    start = starting_adapter(plan)
    if start and start.is_peft:
        return adapter_pin_check(start.path, "Name an identical copy with hf_model.")
    checkpoint = loaded_checkpoint(plan.config.checkpoint) if plan.config.peft else None
    pin = Provenance.read(checkpoint).base if checkpoint else None
    if not pin:
        return None
    key = "checkpoint.pretrained_checkpoint" if pin.checkpoint else "hf_model"
    return PinCheck(pin, f"The adapter in {checkpoint} fits no other base. Name an identical copy with {key}.")
