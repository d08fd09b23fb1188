"""Run a fused branch and Megatron's own on one input, and measure how they differ. The run's state is left alone."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from core_hooks import Chunk, Seam
from megaplug_fast import upstream
from megaplug_fast.branches.base import Branch, EagerRunner, LayerInputs
from megaplug_fast.branches.modules import ProjectionBuilder
from megaplug_fast.branches.moe import Moe
from megaplug_fast.branches.router import probs_and_routing_map
from megaplug_fast.ops.projection import Output
from megaplug_fast.ops.storage import stored

_MOE = "megatron.core.transformer.moe"
_REASON = "comparing a fused branch with Megatron's, unseen by the run"
_FORK_RNG = Seam("megatron.core.tensor_parallel.random:_fork_rng", _REASON)
_LOG_AUX_LOSS = Seam(f"{_MOE}.moe_logging:MoEMetricsTracker.record", _REASON)
_AUX_LOSS_SCALE = Seam(f"{_MOE}.moe_utils:MoEAuxLossAutoScaler.main_loss_backward_scale", _REASON)

_OTHER_BRANCH = {"self_attention": ("pre_mlp_layernorm", "mlp"), "mlp": ("input_layernorm", "self_attention")}
_INPUT_STD = 2**-7
"""The norm undoes this scale. So the residual is small, and does not hide the branch's own output or gradient."""
_TOLERANCES = {torch.float32: 0.01, torch.bfloat16: 0.06}
_FP8_TOLERANCE = 0.3
"""The sides' scales differ, so each rounds a gradient to E5M2's two bits in its own way."""
_VECTOR_ALLOWANCE = 3
"""The gradient of a small vector, such as a scan's rates, is a few sums whose terms mostly cancel."""
_MAX_REROUTED = 0.3
"""Rounding decides between experts that nearly tie. That sends some tokens in a hundred elsewhere."""


class Outcome(NamedTuple):
    """What one side computed. The tensors are on the CPU."""

    tensors: dict[str, Tensor]
    routing_map: Tensor | None
    """In an MoE, this is [tokens, experts], and true where a token goes."""


class Difference(NamedTuple):
    name: str
    size: float
    """This is relative to Megatron's result."""
    limit: float


class Comparison:
    """The input and most weights are random. The shapes and the samples are those of a real micro-batch."""

    def __init__(
        self, branch_class: type[Branch], layer: Any, chunk: Chunk, megatron_forward: Callable[[Tensor], Any],
        hidden_states: Tensor, inputs: LayerInputs,
    ) -> None:  # fmt: skip
        self.branch_class = branch_class
        self.layer = layer
        self.chunk = chunk
        self.inputs = inputs
        self.hidden_states = hidden_states
        self._megatron_forward = megatron_forward
        self._rerouted = 0.0

    @cached_property
    def modules(self) -> dict[str, nn.Module]:
        """Return the layer's modules by name, without those of its other branch."""
        others = _OTHER_BRANCH.get(self.branch_class.attribute, ())
        return {name: each for name, each in self.layer.named_modules() if name.partition(".")[0] not in others}

    @cached_property
    def parameters(self) -> dict[str, nn.Parameter]:
        return {name: each for name, each in self.layer.named_parameters() if name.rpartition(".")[0] in self.modules}

    def run(self, fused: bool, backward: bool = True) -> Outcome:
        """Run one side. All ranks of the pipeline stage must call it together."""
        # Every rank draws the same numbers, since some hold copies of the same tensor.
        generator = torch.Generator(self.hidden_states.device).manual_seed(0)
        x = _random_like(self.hidden_states, _INPUT_STD, generator).requires_grad_()
        grad_output = _random_like(x, 1, generator).flatten(0, 1)
        with self._isolated(fused, generator) as stand_ins, torch.set_grad_enabled(backward):
            output, routing_map = self._fused(x) if fused else self._megatron(x)
            if not backward:
                return Outcome({}, routing_map)
            tokens = self._compared_tokens.to(x.device)
            output.backward(grad_output * tokens[:, None])
            assert x.grad is not None
            tensors = {"the output": output.detach()[tokens], "the input's gradient": x.grad.flatten(0, 1)[tokens]}
            for name, parameter in stand_ins.items():
                if parameter.requires_grad:
                    tensors[f"the gradient of {name}"] = _whole_gradient(parameter)
            return Outcome({name: tensor.cpu() for name, tensor in tensors.items()}, routing_map)

    def leave_out_rerouted_tokens(self, found: Outcome, wanted: Outcome) -> None:
        """From now on, a token that the sides sent to different experts gets no gradient and is not compared."""
        assert found.routing_map is not None and wanted.routing_map is not None
        is_rerouted = (found.routing_map != wanted.routing_map).any(1) & self._compared_tokens
        # A rank may hold only a few tokens that are not padding, and their share would say nothing.
        self._rerouted = int(is_rerouted.sum()) / max(int(self._compared_tokens.sum()), 32)
        self._compared_tokens &= ~is_rerouted

    def differences(self, found: Outcome, wanted: Outcome) -> list[Difference]:
        tolerance = _FP8_TOLERANCE if upstream.fp8_is_on() else _TOLERANCES[self.hidden_states.dtype]
        # The experts' parameters count as one, since an expert may have had very few tokens.
        squares: dict[tuple[str, float], Tensor] = defaultdict(lambda: torch.zeros(2))
        for name, tensor in wanted.tensors.items():
            limit = tolerance * (_VECTOR_ALLOWANCE if tensor.dim() == 1 else 1)
            norms = [(found.tensors[name].float() - tensor).norm(), tensor.float().norm()]
            squares[re.sub(r"(weight|bias)\d+$", r"\1", name), limit] += torch.stack(norms).square()
        # A gradient that should be zero is all rounding, so it is measured against the others.
        floor = 1e-10 * max(float(size) for _, size in squares.values()) + 1e-30
        result = [
            Difference(name, float(error / (size + floor)) ** 0.5, limit)
            for (name, limit), (error, size) in squares.items()
        ]
        return [Difference("the routing", self._rerouted, _MAX_REROUTED), *result]

    def _fused(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        # This branch is thrown away, since it refers to the stand-ins.
        branch = self.branch_class(self.layer, self.chunk, ProjectionBuilder(self.layer.config, self.chunk))
        routings = []
        if isinstance(branch, Moe):
            router = branch.router

            def route_and_note(*inputs: Any) -> Any:
                routings.append(router(*inputs))
                return routings[0]

            branch.router = route_and_note  # type: ignore[assignment]
        output = branch(x.flatten(0, 1), EagerRunner(self.inputs), Output.NEW)
        return output, probs_and_routing_map(routings[0])[1].cpu() if routings else None

    def _megatron(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        routings: list[tuple[Tensor, Tensor]] = []
        with contextlib.ExitStack() as stack:
            if self.branch_class is Moe:
                router = self.layer.mlp.router
                # `merged_rows` has put the fused router here.
                vars(router).pop("forward", None)
                stack.enter_context(router.register_forward_hook(lambda _, inputs, result: routings.append(result)))
            output = self._megatron_forward(x)
        output = (output[0] if isinstance(output, tuple) else output).flatten(0, 1)
        if not routings:
            return output, None
        probs, routing_map = routings[0]
        # The map is either a mask of [tokens, experts] or indices of [tokens, top-k].
        if routing_map.dtype != torch.bool:
            routing_map = torch.zeros_like(probs, dtype=torch.bool).scatter_(1, routing_map.long(), True)
        return output, routing_map.cpu()

    @cached_property
    def _compared_tokens(self) -> Tensor:
        """Return a mask of this rank's tokens without the padding, where each side may compute what it likes."""
        packing = self.inputs.packed_seq_params
        count = self.hidden_states.shape[:2].numel()
        if packing is None:
            return torch.ones(count, dtype=torch.bool)
        groups = self.chunk.pg_collection
        exchange = self.inputs.batch.exchange
        shards = groups.tp.size() if self.layer.config.sequence_parallel else 1
        positions = exchange.gathered.cpu() if exchange else torch.arange(count * shards)
        positions = positions.chunk(groups.cp.size())[groups.cp.rank()].chunk(shards)[groups.tp.rank() % shards]
        bounds = packing.cu_seqlens_q.cpu().flatten().long()
        padded = packing.cu_seqlens_q_padded
        starts = (bounds if padded is None else padded.cpu().flatten().long())[:-1]
        samples = torch.searchsorted(starts, positions, right=True) - 1
        return positions - starts[samples] < bounds.diff()[samples]

    @contextlib.contextmanager
    def _isolated(self, fused: bool, generator: torch.Generator) -> Iterator[dict[str, Tensor]]:
        """Give the modules stand-ins for their parameters and buffers, and yield the former by name.

        DDP has no hook on a stand-in. Whatever a module sets on itself meanwhile, such as its FP8 state, is undone.
        """
        stand_ins: dict[str, Tensor] = {}
        for name, parameter in self.parameters.items():
            if quantized := stored(parameter):
                # Only the fused side can read a weight that is stored quantized.
                values = None if fused else quantized.dequantize(parameter.size(1)).to(parameter.dtype).contiguous()
            else:
                values = self._values(name, parameter.data, generator)
            stand_ins[name] = parameter if values is None else _stand_in(parameter, values)
        replacements = {id(self.parameters[name]): each for name, each in stand_ins.items()}
        batch = self.inputs.batch
        with contextlib.ExitStack() as stack:
            stack.callback(_free, [each for name, each in stand_ins.items() if each is not self.parameters[name]])
            stack.enter_context(_FORK_RNG.get()())
            stack.enter_context(_LOG_AUX_LOSS.replaced(lambda *unused, **unused_options: None))
            # One rerouted token changes the auxiliary loss's gradient for all, so that gradient is scaled to zero.
            stack.enter_context(_AUX_LOSS_SCALE.replaced(torch.zeros((), device=self.hidden_states.device)))
            stack.callback(setattr, batch, "supervised", batch.supervised)
            batch.supervised = None
            for module in self.modules.values():
                replacements |= {id(buffer): buffer.clone() for buffer in module.buffers(recurse=False)}
                stack.enter_context(_with_replacements(module, replacements))
                # Mamba's helper for context parallelism has its own references to the mixer's parameters.
                if helper := vars(module).get("cp"):
                    stack.enter_context(_with_replacements(helper, replacements))
                module.training = True
                if isinstance(module, nn.Dropout) and module.p:
                    # The sides would draw different masks. They still take the path with dropout, but drop nothing.
                    module.p = 1e-30
            # Should anything else still refer to a real parameter, no gradient can reach it.
            for parameter in self.parameters.values():
                stack.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_(False)
            yield stand_ins

    def _values(self, name: str, real: Tensor, generator: torch.Generator) -> Tensor:
        """Draw values on which rounding matters little.

        A trained model's outliers can make attention so sharp that two sound kernels disagree. And LoRA's B starts at
        zero, which would hide its term and the gradient of A.
        """
        if "norm" in name:
            return _random_like(real, 0.1, generator) + (not self.layer.config.layernorm_zero_centered_gamma)
        if name.endswith(".bias"):
            return _random_like(real, 0.1, generator)
        if name.endswith("weight") and real.dim() == 2:
            return _random_like(real, real.size(1) ** -0.5 / (4 if ".adapter.linear_out" in name else 1), generator)
        # The experts' numbered weights are too large to copy, and the rates of a scan have ranges of their own.
        return real


def _random_like(tensor: Tensor, std: float, generator: torch.Generator) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format).normal_(0, std, generator=generator)


def _stand_in(parameter: Tensor, values: Tensor) -> Tensor:
    """Return a parameter with the attributes of this one, and a `main_grad` of its own."""
    stand_in = nn.Parameter(values, parameter.requires_grad)
    vars(stand_in).update(vars(parameter))
    if parameter.requires_grad:
        main_grad = torch.zeros_like(getattr(parameter, "main_grad", parameter))
        vars(stand_in).update(main_grad=main_grad, grad_added_to_main_grad=False)
    return stand_in


def _whole_gradient(parameter: Any) -> Tensor:
    """Do what DDP's hook would."""
    if parameter.grad is not None and not parameter.grad_added_to_main_grad:
        parameter.main_grad.add_(parameter.grad)
    return parameter.main_grad


def _free(stand_ins: list[Tensor]) -> None:
    """A dispatcher keeps its last tensors, and through their graph it would keep the stand-ins' memory."""
    for each in stand_ins:
        vars(each).clear()
        each.grad = None
        each.data = each.new_empty(0)


@contextlib.contextmanager
def _with_replacements(owner: Any, replacements: dict[int, Tensor]) -> Iterator[None]:
    """Replace tensors by their ids, in the attributes and in plain dictionaries there. Then restore all attributes."""
    attributes = vars(owner)
    original = dict(attributes)
    for name, value in original.items():
        if type(value) is dict:
            attributes[name] = {key: replacements.get(id(item), item) for key, item in value.items()}
        else:
            attributes[name] = replacements.get(id(value), value)
    try:
        yield
    finally:
        attributes.clear()
        attributes.update(original)
