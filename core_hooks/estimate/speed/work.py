"""Count the FLOPs, the memory traffic and the CPU overhead of Megatron's own blocks, loss and optimizer."""

from dataclasses import dataclass

from core_hooks.api.footprint import FP32
from core_hooks.api.work import Work
from core_hooks.estimate.memory.activations import Activations
from core_hooks.estimate.memory.passes import logit_bytes
from core_hooks.estimate.speed.rates import Rates
from core_hooks.estimate.speed.samples import SampleLengths
from core_hooks.shape.heads import attention_heads
from core_hooks.shape.linears import Block, Linear, block_linears, is_adapted
from core_hooks.shape.model import ATTENTION, MOE
from core_hooks.shape.norms import block_norms

OPTIMIZER_WORK = Work("optimizer", 0, {"update": 30, "gradients": 8, "unfused": 26})
"""Adam reads and writes its state once. The gradients are zeroed, and read for their norm. Megatron makes further
passes to scale, clip and copy."""

_EAGER_NORM_PASSES = 32
"""Gemma 4's norms read or write about this many FP32 tensors of their input's size, a third in the forward pass."""

_PERMUTATION_PASSES = 6
"""Under EP, the routed rows are gathered to be sent and summed when they return, in both passes."""

_MIXING_MODULES = 3
"""A recurrent mixer runs a convolution, the recurrence and a norm between its projections."""


@dataclass(frozen=True)
class WorkCounter:
    activations: Activations
    rates: Rates
    sample_lengths: SampleLengths
    """Attention stays within each sample."""

    @property
    def gemms_per_weight(self) -> int:
        """The forward pass and the input gradient take one GEMM each, and the gradient of a trained weight a third."""
        return 3 if self.activations.peft is None else 2

    def block_work(self, block: Block) -> Work:
        activations = self.activations
        rates = self.rates
        shape = activations.shape
        parallel = activations.parallel
        linears = block_linears(shape, block)
        adapted = [linear for linear in linears if is_adapted(activations.peft, linear)]

        flops = sum(map(self._linear_flops, linears)) + sum(map(self._adapter_flops, adapted))
        traffic = {
            "weights": sum(map(self._weight_traffic, linears)),
            "activations": rates.activation_passes * sum(map(self._activation_bytes, linears)),
            "unfused": rates.unfused_passes * sum(map(self._activation_bytes, linears + adapted)),
        }
        cpu_ms = {
            "layer": rates.layer_ms,
            "adapters": rates.adapter_ms * len(adapted),
            "unfused": rates.module_ms * len(linears + adapted),
        }
        if eager_norms := [norm for norm in block_norms(shape, block) if norm.is_eager]:
            traffic["eager_norms"] = _EAGER_NORM_PASSES * FP32 * sum(map(activations.norm_elements, eager_norms))
            cpu_ms["eager_norms"] = rates.module_ms * len(eager_norms)
        if block.symbol == MOE:
            num_experts = shape.model.num_moe_experts
            flops += 2 * self.gemms_per_weight * shape.model.hidden_size * num_experts / parallel.sp
            cpu_ms["routing"] = rates.routing_ms
            cpu_ms["experts"] = rates.expert_ms * num_experts / parallel.ep
            if parallel.ep > 1:
                routed_features = shape.expert_input_width * self._rank_share(linears[0])
                traffic["permutation"] = _PERMUTATION_PASSES * routed_features * activations.element_size
        elif block.symbol in shape.mixers:
            in_proj = linears[0]
            traffic["mixing"] = rates.mixing_passes * in_proj.out_features * activations.element_size / parallel.tp
            cpu_ms["mixing_modules"] = rates.module_ms * _MIXING_MODULES
        cpu_seconds = {name: ms / 1000 for name, ms in cpu_ms.items()}
        attention_flops = self._attention_flops(block) if block.symbol == ATTENTION else 0
        return Work(activations.part_name(block), flops, traffic, cpu_seconds, attention_flops=attention_flops)

    def loss_work(self, vocab_size: int, supervised_share: float) -> Work:
        """Count the output layer and the loss. The CPU overhead includes that of the embedding."""
        activations = self.activations
        vocab_shard = vocab_size / activations.parallel.tp
        heads = 1 + activations.shape.mtp_depth
        flops = 2 * self.gemms_per_weight * heads * activations.shape.model.hidden_size * vocab_shard
        traffic = {
            "logits": 4 * heads * vocab_shard * activations.element_size,
            "softmax": 3 * logit_bytes(activations, vocab_size),
        }
        cpu_seconds = {"layer": (1 + heads) * self.rates.layer_ms / 1000}
        return Work("loss", flops, traffic, cpu_seconds, supervised_share)

    def _attention_flops(self, block: Block) -> float:
        activations = self.activations
        heads = attention_heads(activations.shape, block.variant)
        # In a packed row, latent attention pads its values to the keys' width.
        value_dim = heads.key_dim if activations.is_packed else heads.value_dim
        mean_keys = self.sample_lengths.mean_keys(block.variant.window)
        return 2 * mean_keys * heads.query_heads * (heads.key_dim + value_dim) / activations.parallel.tp

    def _rank_share(self, linear: Linear) -> float:
        """Return how many full-size multiplications with this weight the rank does per token."""
        parallel = self.activations.parallel
        if linear.num_experts:
            return self.activations.shape.model.moe_router_topk / parallel.sp
        return 1 / (parallel.sp if linear.is_replicated else parallel.tp)

    def _linear_flops(self, linear: Linear) -> float:
        return 2 * self.gemms_per_weight * linear.in_features * linear.out_features * self._rank_share(linear)

    def _adapter_flops(self, linear: Linear) -> float:
        """Count three GEMMs for each of `lora_a` and `lora_b`."""
        peft = self.activations.peft
        lora_rank = peft.dim if peft else 0
        return 6 * lora_rank * (linear.in_features + linear.out_features) * self._rank_share(linear)

    def _activation_bytes(self, linear: Linear) -> float:
        """Size the layer's input and output per token."""
        return (linear.in_features + linear.out_features) * self._rank_share(linear) * self.activations.element_size

    def _weight_traffic(self, linear: Linear) -> float:
        """Return the bytes per token. Even a small micro-batch reads a weight twice and adds to its gradient."""
        activations = self.activations
        parallel = activations.parallel
        local_copies = (linear.num_experts / parallel.ep or 1) / linear.shards(parallel)
        bytes_per_weight = 2 * activations.element_size
        if activations.peft is None:
            bytes_per_weight += 2 * FP32
        return linear.in_features * linear.out_features * local_copies * bytes_per_weight / activations.tokens
