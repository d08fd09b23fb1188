"""Run a fused branch in place of Megatron's, with its recompute."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from core_hooks import Chunk
from megaplug_fast import upstream
from megaplug_fast.branches.base import Branch, EagerRunner, LayerInputs
from megaplug_fast.branches.modules import ProjectionBuilder
from megaplug_fast.install.comparison import Comparison
from megaplug_fast.install.first_run import Verdict, verdict_on
from megaplug_fast.install.site import Site
from megaplug_fast.ops.projection import Output
from megaplug_fast.token_layout import TokenLayout, token_layout

_ONLY_FOR_MEGATRON = ("inference_context", "inference_params", "attention_bias", "extract_layer_indices")
"""With one of these inputs, such as a KV cache, attention, GDN and Mamba are left to Megatron. No MLP reads them."""

_FOR_THE_BRANCH = ("packed_seq_params", "attention_mask", "rotary_pos_emb", "padding_mask")


def is_only_for_megatron(keywords: Mapping[str, Any]) -> bool:
    return any(keywords.get(name) is not None for name in _ONLY_FOR_MEGATRON)


def layer_inputs(chunk: Chunk, hidden_states: Tensor, keywords: Mapping[str, Any]) -> LayerInputs:
    """`keywords` are those that Megatron gives a layer or the decoder."""
    config = chunk.config
    sequence_shards = config.tensor_model_parallel_size if config.sequence_parallel else 1
    shape = (len(hidden_states) * sequence_shards, hidden_states.size(1))
    batch = token_layout(keywords.get("packed_seq_params"), shape, chunk.pg_collection.cp, hidden_states.device)
    return LayerInputs(batch, *map(keywords.get, _FOR_THE_BRANCH))


class FusedForward:
    """Stands in for the method of Megatron's layer that computes the branch."""

    def __init__(self, speedup: str, branch_class: type[Branch], site: Site, chunk: Chunk, recomputes: bool) -> None:
        layer = site.layer
        config = layer.config
        self.verdict: Verdict | None = None
        """This says whether the fused branch may run on this card. It is None until the first pass."""
        self._speedup = speedup
        self._megatron_forward = site.installed
        self._branch_class = branch_class
        self._site = site
        self._layer = layer
        self._chunk = chunk
        self.recomputes = recomputes
        """This is true where selective recompute covers the branch."""
        self._builder = ProjectionBuilder(config, chunk)
        self._branches: dict[tuple[bool, ...], Branch] = {}
        # Nothing reads the recomputed output of the last branch in a checkpoint. In a GPT layer the MLP reads
        # attention's. MTP's layers, which are not in the decoder, always compute their output.
        segment_size = (config.recompute_method == "uniform" and config.recompute_num_layers) or 1
        ends_segment = site.ends_layer and layer in chunk.decoder.layers[segment_size - 1 :: segment_size]
        is_recomputed_alone = recomputes and layer in chunk.decoder.layers
        self._ends_recomputation = is_recomputed_alone or (ends_segment and config.recompute_granularity == "full")

    @property
    def branch(self) -> Branch:
        """A branch is built with the adapters that are enabled, so there is one for each set of those."""
        enabled = self._enabled_adapters()
        if enabled not in self._branches:
            self._branches[enabled] = self._branch_class(self._layer, self._chunk, self._builder)
        return self._branches[enabled]

    @cached_property
    def _enabled_adapters(self) -> Callable[[], tuple[bool, ...]]:
        return upstream.adapter_switches(getattr(self._layer, self._branch_class.attribute))

    @property
    def has_run(self) -> bool:
        return self.verdict is not None and not self.verdict.failure

    @property
    def kernels(self) -> list[str]:
        if self.verdict is None:
            return []
        if self.verdict.failure:
            return [f"Megatron's own branch: {self.verdict.failure}"]
        return [*self.branch.kernels, *self._builder.kernels]

    @cached_property
    def _trainable(self) -> list[Tensor]:
        return [parameter for parameter in self._layer.parameters() if parameter.requires_grad]

    def prepare(self) -> None:
        """Do what a pass does only in a step's first micro-batch: wait for the weights, and cast them to FP8."""
        upstream.wait_for_parameters(self._trainable)
        self._builder.refresh_fp8_weights()

    def parameter_state(self) -> list[int]:
        """Say which parameters are still trained, and where they lie.

        They and their gradients are in a few buffers, so the addresses of the first and the last one stand for all.
        """
        ends: list[Any] = self._trainable[:1] + self._trainable[-1:]
        addresses = [tensor.data_ptr() for each in ends for tensor in (each, each.main_grad)]
        return [*addresses, *(each.requires_grad for each in self._trainable)]

    def __call__(self, hidden_states: Tensor, *others: Any, **keywords: Any) -> Tensor | tuple[Tensor, None]:
        """`hidden_states` is [sequence, batch, hidden size]."""
        if self._branch_class.attribute != "mlp" and is_only_for_megatron(keywords):
            return self._megatron_forward(hidden_states, *others, **keywords)
        upstream.wait_for_parameters(self._trainable)
        inputs = layer_inputs(self._chunk, hidden_states, keywords)
        batch = inputs.batch

        def run(x: Tensor) -> Tensor:
            return self.branch(x.flatten(0, 1), EagerRunner(inputs), self._output_use(batch, x)).view_as(x)

        def run_megatron(x: Tensor) -> Tensor | tuple[Tensor, None]:
            return self._megatron_forward(x, *others, **keywords)

        if self.verdict is None:
            sides = (self._branch_class, self._layer, self._chunk, run_megatron)
            self.verdict = verdict_on(self._speedup, Comparison(*sides, hidden_states, inputs))
        if self.verdict.failure:
            return run_megatron(hidden_states)

        if self.recomputes and self._layer.training:
            output = upstream.checkpoint(run, hidden_states)
        else:
            output = run(hidden_states)
        batch.release(output)
        if self._site.ends_stage:
            output = upstream.viewless(output)
        return (output, None) if self._site.returns_context else output

    def _output_use(self, batch: TokenLayout, hidden_states: Tensor) -> Output:
        # A checkpoint keeps its input, so that is never overwritten. Only its second pass has gradients enabled.
        if upstream.is_checkpointing(self._layer.config):
            return Output.UNREAD if self._ends_recomputation and torch.is_grad_enabled() else Output.NEW
        return Output.IN_PLACE if batch.may_overwrite(hidden_states) else Output.NEW
