"""Load the trained weights into the skeleton piece by piece: one layer at a time, and only a few of its experts.

A task is Bridge's `WeightConversionTask`. It pairs one of Megatron's tensors with its names in Hugging Face's model.
"""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import batched, chain, groupby
from typing import Any

import torch

from core_hooks import upstream
from core_hooks.api.errors import MegaplugError
from core_hooks.api.seams import Seam
from core_hooks.api.types import Chunk
from core_hooks.upstream.adapters import adapted_layers, dora_magnitude, scaled_factors
from core_hooks.upstream.pickles import saved_adapter
from core_hooks.upstream.vocabulary import embedding_or_head, growing_hf_weights, loading_any_padding
from core_hooks.upstream.weights import StoredTensors, Task
from core_hooks.verbs.export.adapter import NoAdapterError
from core_hooks.verbs.export.job import ExportJob
from core_hooks.verbs.export.merge import Merger, Update
from core_hooks.verbs.export.precision import keeps_in_fp32
from core_hooks.verbs.export.skeleton import MetaMatrices, make_loadable, placeholder_like
from core_hooks.verbs.export.stacking import StackMemory, joining_without_copies
from core_hooks.verbs.export.vocabulary import Vocabulary
from core_hooks.verbs.export.weights import HEAD, SourceWeights

_SHIFTED_NORM = Seam(
    "megatron.bridge.models.conversion.param_mapping:RMSNorm2ZeroCenteredRMSNormMapping",
    "knowing which exports round a weight",
)

_EXPERT_BYTES = 2**27
"""Experts are loaded in batches of about this many bytes."""

_LAYER_PREFIX = re.compile(r".*?layers\.\d+\.|.*?(?=\.to_wrap\.|\.adapter\.|$)")
"""This matches the layer in a tensor's name. Outside the layers, it matches what a weight and its adapter share."""

_ADAPTED_WEIGHT = re.compile(r"(?P<wrapper>.+)\.to_wrap\.weight(?P<expert>\d*)")
"""LoRA's wrapper holds the frozen layer as `to_wrap`. Grouped experts number their weights, as in `weight3`."""

_EXPERT_NUMBER = re.compile(r"\d+$|(?<=local_experts\.)\d+")


class TrainedModel:
    """This fills a skeleton with the run's weights as they are needed, and frees them again."""

    def __init__(
        self,
        bridge: Any,
        chunk: Chunk,
        job: ExportJob,
        saved_config: dict[str, Any],
        source: SourceWeights | None,
        vocabulary: Vocabulary,
    ) -> None:
        """`chunk` is the skeleton, and `saved_config` is the checkpoint's."""
        self._bridge = bridge
        self._source = source
        self.vocabulary = vocabulary
        self.chunks = [chunk]
        peft_config = saved_config.get("peft")
        self.peft = saved_adapter(peft_config) if peft_config else None
        # Without a checkpoint of the base weights, they are read from the Hugging Face folder.
        base_checkpoint = job.base_checkpoint if peft_config else job.checkpoint
        self._base = StoredTensors.of_model(base_checkpoint, chunk) if base_checkpoint else None
        self._adapters = None
        if self.peft:
            with MetaMatrices():
                # With `training=False`, Bridge fails on the parts that a CanonicalLoRA leaves out.
                self.chunks = [wrapped.requires_grad_(False).eval() for wrapped in self.peft(self.chunks)]
            with loading_any_padding():
                self._adapters = StoredTensors.of_adapters(
                    job.checkpoint, self.chunks[0], self.peft, upstream.saved_tp_of(saved_config)
                )
        make_loadable(self.chunks[0])
        self._tensors = dict(chain(self.chunks[0].named_parameters(), self.chunks[0].named_buffers()))
        self._wrappers = adapted_layers(self.chunks[0])
        self._adapted_per_expert = {name for name, each in self._wrappers.items() if _has_factors_per_expert(each)}
        self._merged: set[str] = set()
        self._doubled_tensor: str | None = None
        self.merger = Merger(getattr(torch, job.dtype))

    @property
    def tied_head(self) -> str | None:
        """Return the output layer's name, if it has an adapter and shares its weight with the embedding."""
        for name, wrapper in self._wrappers.items():
            if name.endswith("output_layer") and wrapper.to_wrap.weight is None:
                return name
        return None

    @property
    def shifts_norm_weights(self) -> bool:
        """Say whether the conversion adds 1 to a zero-centred gamma, as in Qwen3.5's GDN. That sum is rounded."""
        return any(isinstance(task.mapping, _SHIFTED_NORM.get()) for task in self._tasks)

    def double_tied_head(self) -> None:
        """Double the update of the tied head's adapter, to reproduce a run that added it twice."""
        self._doubled_tensor = f"{self.tied_head}.adapter.linear_out.weight"

    def as_hf(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield every tensor under its Hugging Face name, with LoRA merged."""
        head = self.tied_head
        converted = upstream.convert_to_hf(self._bridge, self.chunks, self._load_layer_by_layer)
        for name, tensor in joining_without_copies(converted):
            # For a tied head, Bridge yields a copy of the embedding, which lacks the head's update.
            if not (head and name.endswith(HEAD)):
                yield name, tensor
        if head:
            yield HEAD, self._untie_head(head)
        if unmerged := self._wrappers.keys() - self._merged:
            raise MegaplugError(f"The adapter of {min(unmerged)} cannot be merged. Export it with --adapter.")

    def load_adapters(self) -> None:
        """Load all the adapters, and none of the weights that they adapt."""
        # A LoRA checkpoint also holds the routers' expert biases, which load balancing may have changed.
        biases = [task for task in self._tasks if task.param_name.endswith("expert_bias")]
        self._load_base(biases)
        originals = [task.param_weight.clone() for task in biases]
        self._load(self._adapters, self._adapter_names())
        if not all(torch.equal(task.param_weight, original) for task, original in zip(biases, originals, strict=True)):
            raise NoAdapterError(
                "Training also moved the routers' expert biases, which a PEFT adapter cannot hold",
                "train with model.moe_router_bias_update_rate=0",
            )

    def load_embedding_and_head(self) -> dict[str, torch.Tensor]:
        """Return the "embedding" and, if it is untied, the "head", with the token rows that LoRA trained."""
        tasks = {part: task for task in self._tasks if (part := embedding_or_head(task.param_name))}
        self._load_base(list(tasks.values()))
        return {part: task.param_weight.data for part, task in tasks.items()}

    def tensor_names(self, prefix: str = "") -> list[str]:
        """Return the names of the skeleton's parameters and buffers that begin with `prefix`."""
        return [name for name in self._tensors if name.startswith(prefix)]

    @contextlib.contextmanager
    def loaded(self, names: Collection[str], dtypes: Mapping[str, torch.dtype]) -> Iterator[None]:
        """Load these tensors for the length of the block, without merging LoRA. Those in `dtypes` take that type."""
        for name, dtype in dtypes.items():
            _set_dtype(self._tensors[name], dtype)
        wanted = set(names)
        tasks = [task for task in self._tasks if task.param_name in wanted]
        adapters = [name for name in self._adapter_names() if name in wanted]
        self._load_base(tasks, borrows=True)
        self._load(self._adapters, adapters)
        yield
        self._release(task.param_name for task in tasks)
        self._release(adapters)

    @cached_property
    def _tasks(self) -> list[Task]:
        return upstream.conversion_tasks(self._bridge, self.chunks)

    def _load_layer_by_layer(self, tasks: list[Task]) -> Iterator[Task]:
        """Yield each task with its weight loaded and LoRA merged, and free the weight once Bridge has converted it."""
        tasks_by_layer = defaultdict(list)
        for task in tasks:
            if any(keeps_in_fp32(self._source, name) for name in task.hf_param_names):
                _set_dtype(task.param_weight, torch.float32)
            tasks_by_layer[_layer_prefix(task.param_name)].append(task)
        adapters_by_layer = defaultdict(list)
        for name in self._adapter_names():
            adapters_by_layer[_layer_prefix(name)].append(name)

        stack_memory = StackMemory()
        for layer, layer_tasks in tasks_by_layer.items():
            dense = [task for task in layer_tasks if ".experts." not in task.param_name]
            experts = [task for task in layer_tasks if ".experts." in task.param_name]
            with self._checking_in_background():
                self._load_base(dense, borrows=True)
                # These come second, since the checkpoint's expert biases replace those of the base.
                self._load(self._adapters, adapters_by_layer[layer])
                merged = self._merge_tasks(dense)
            yield from merged
            del merged
            for group in _expert_groups(experts):
                yield from self._load_experts(group, stack_memory)
            self._release(task.param_name for task in dense)
            self._release(adapters_by_layer[layer])

    def _load_experts(self, tasks: Sequence[Task], stack_memory: StackMemory) -> Iterator[Task]:
        """Load and merge one of the `_expert_groups`, a batch at a time."""
        like = tasks[0].param_weight
        # Bridge holds these experts until it can stack them all, so each goes straight to its place in the stack.
        stack = stack_memory.empty((len(tasks), *like.shape), like.dtype) if _is_stacked(tasks[0]) else None
        with self._opening_files_once():
            for numbers in batched(range(len(tasks)), math.ceil(_EXPERT_BYTES / like.nbytes)):
                batch = [tasks[number] for number in numbers]
                with self._checking_in_background():
                    self._load_base(batch, borrows=True)
                    merged = self._merge_tasks(batch, None if stack is None else [stack[number] for number in numbers])
                yield from merged
                del merged
                self._release(task.param_name for task in batch)

    def _checking_in_background(self) -> contextlib.AbstractContextManager[None]:
        return self._source.weights.checking_in_background() if self._source else contextlib.nullcontext()

    def _opening_files_once(self) -> contextlib.AbstractContextManager[None]:
        return self._source.weights.opening_files_once() if self._source else contextlib.nullcontext()

    def _merge_tasks(self, tasks: Sequence[Task], places: Sequence[torch.Tensor] | None = None) -> list[Task]:
        """Return the tasks with LoRA merged. `places` take the weights, if given.

        LoRA is merged before the conversion, while the rows of lora_b are still in the order of the weight's rows.
        """
        results = []
        pairs_by_adapter = defaultdict(list)
        for number, task in enumerate(tasks):
            weight = task.param_weight.data
            if match := _ADAPTED_WEIGHT.fullmatch(task.param_name):
                results.append(places[number] if places else torch.empty(weight.shape, dtype=weight.dtype))
                expert = int(match["expert"] or 0) if match["wrapper"] in self._adapted_per_expert else 0
                pairs_by_adapter[match["wrapper"], expert].append((weight, results[-1]))
            else:
                results.append(places[number].copy_(weight) if places else weight)
        self.merger.merge([self._update(*adapter, pairs) for adapter, pairs in pairs_by_adapter.items()])
        for task, result in zip(tasks, results, strict=True):
            task.param_weight.data = result
        # Bridge keeps an expert's tensor until it can stack them all. Releasing the parameter must not empty that.
        return [replace(task, param_weight=task.param_weight.data) for task in tasks]

    def _untie_head(self, head: str) -> torch.Tensor:
        """Read the embedding once more, and return it with the update of the head's adapter added."""
        embedding = next(task for task in self._tasks if task.param_name.endswith("word_embeddings.weight"))
        self._load_base([embedding])
        self._load(self._adapters, [name for name in self._adapter_names() if name.startswith(f"{head}.")])
        weight = embedding.param_weight.data
        self._release([embedding.param_name])
        self.merger.merge([self._update(head, 0, [(weight, weight)])])
        return weight

    def _update(self, name: str, expert: int, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> Update:
        """Return one adapter's update, and count the adapter as merged. Each pair is a weight and its result."""
        wrapper = self._wrappers[name]
        self._merged.add(name)
        weights, results = zip(*pairs, strict=True)
        return Update(scaled_factors(wrapper, expert), weights, results, dora_magnitude(wrapper))

    def _adapter_names(self) -> list[str]:
        if not self._adapters:
            return []
        return [name for name in self._tensors if _checkpoint_key(name) in self._adapters.layout]

    def _load_base(self, tasks: Sequence[Task], *, borrows: bool = False) -> None:
        """Load the base's weights. With `borrows`, each may be a view of its file, with any strides."""
        if self._base:
            self._load(self._base, [task.param_name for task in tasks])
        elif tasks:
            if not borrows:
                # Bridge copies into each parameter, so a placeholder must get memory of its own first.
                for task in tasks:
                    task.param_weight.data = torch.empty(task.param_weight.shape, dtype=task.param_weight.dtype)
            borrowed = tasks if borrows else []
            with (
                self._opening_files_once() if borrows else contextlib.nullcontext(),
                growing_hf_weights(self.vocabulary.size),
                upstream.loading_without_copies(borrowed),
            ):
                upstream.load_from_hf(self._bridge, self.chunks, tasks)
        self.vocabulary.apply_trained_rows(tasks)

    def _load(self, checkpoint: StoredTensors | None, names: Sequence[str]) -> None:
        values = checkpoint.read(map(_checkpoint_key, names)) if checkpoint else {}
        for name in names:
            tensor = self._tensors[name]
            tensor.data = values[_checkpoint_key(name)].to(tensor.dtype).reshape(tensor.shape)
            if name == self._doubled_tensor:
                tensor.data *= 2

    def _release(self, names: Iterable[str]) -> None:
        for name in names:
            self._tensors[name].data = placeholder_like(self._tensors[name])


def _set_dtype(placeholder: torch.Tensor, dtype: torch.dtype) -> None:
    """Change the type in which a tensor will be loaded, without allocating its memory."""
    placeholder.data = placeholder_like(torch.empty(placeholder.shape, dtype=dtype, device="meta"))


def _layer_prefix(name: str) -> str:
    return _LAYER_PREFIX.findall(name)[0]


def _checkpoint_key(name: str) -> str:
    """A checkpoint gives a weight the same key whether or not an adapter wraps its layer."""
    return name.replace(".to_wrap.", ".")


def _has_factors_per_expert(wrapper: Any) -> bool:
    """Say whether a factor is [experts, rows, columns]. Otherwise all experts get the same update."""
    return any(factor.ndim == 3 for factor in wrapper.adapter.parameters())


def _is_stacked(task: Task) -> bool:
    """Say whether Hugging Face's model holds this tensor of all experts as one."""
    return getattr(task.mapping, "is_grouped_export", False)


def _expert_groups(experts: Iterable[Task]) -> list[list[Task]]:
    """Group a layer's experts so that each tensor that Bridge stacks is complete before the next one begins."""

    def group_of(task: Task) -> tuple[str, str]:
        stack = _EXPERT_NUMBER.sub("", task.param_name) if _is_stacked(task) else ""
        return re.sub(r"\d+", "", task.param_name), stack

    return [list(tasks) for _, tasks in groupby(sorted(experts, key=group_of), key=group_of)]
