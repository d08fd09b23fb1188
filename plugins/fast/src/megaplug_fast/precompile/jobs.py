"""List each speedup's compile jobs, with the sizes that one rank has. This module imports no torch."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from core_hooks import CompileJob, Config, Machine, ModelConfig
from megaplug_fast.activations import SWIGLU, activation_of
from megaplug_fast.speedups import architecture, layer, rules
from megaplug_fast.speedups.fused_experts import limits_groups, unsupported_router_setting
from megaplug_fast.speedups.short_attention import has_own_kernels

_TARGETS_WITH_GEMMS = ("megaplug_fast.precompile.dense:", "megaplug_fast.precompile.experts:")


@dataclass(frozen=True)
class _Run:
    """The run that the jobs compile for."""

    config: Config
    components: Mapping[str, str]

    @property
    def model(self) -> ModelConfig:
        return self.config.model

    @property
    def tp(self) -> int:
        return self.model.tensor_model_parallel_size

    @property
    def activation(self) -> list[Any]:
        """Return the fields of the `ActivationFunction`, since a job's arguments are JSON."""
        return list(activation_of(self.model) or ())

    @property
    def dtype(self) -> str:
        precision = rules.precision(self.config)
        if precision.bf16:
            return "bfloat16"
        return "float16" if precision.fp16 else "float32"

    def has(self, speedup: str) -> bool:
        return f"speedup.{speedup}" in self.components

    def lora_ranks(self, *modules: str) -> list[int]:
        """Return the rank of each module's adapter, or 0 where it has none."""
        peft = self.config.peft
        return [peft.dim if layer.may_adapt(peft, module) else 0 for module in modules]

    def job(self, name: str, target: str, seconds: float, **sizes: Any) -> CompileJob:
        """`target` is a function in this package. It gets `sizes`, and the fields of `Dummies` as `setting`."""
        base_weights = self.components.get("base_weights")
        setting = {
            "dtype": self.dtype,
            "grad_dtype": "float32" if self.config.ddp.grad_reduce_in_fp32 else self.dtype,
            "trains_base": self.config.peft is None,
            "hidden_size": self.model.hidden_size,
            "base_weights": base_weights if base_weights in ("fp8", "nf4") else None,
            "lora_dropout": bool(getattr(self.config.peft, "dropout", 0)),
        }
        arguments = {"setting": setting, **sizes}
        return CompileJob(name=name, target=f"megaplug_fast.precompile.{target}", arguments=arguments, seconds=seconds)


def _with_quack(job: CompileJob) -> CompileJob:
    return replace(job, compilers=("quack", "triton"))


def _loss_jobs(run: _Run) -> Iterator[CompileJob]:
    # The run may take its vocabulary from the tokenizer, which is not loaded yet. The model's own size stands in.
    vocab_size = run.model.vocab_size
    if not vocab_size:
        return
    if run.model.should_pad_vocab or run.config.tokenizer.use_tokenizer_vocab_size or vocab_size % run.tp:
        vocab_size += -vocab_size % (run.model.make_vocab_size_divisible_by * run.tp)
    exponentials = run.has("fused_products") and vocab_size % 8 == 0
    job = run.job("loss", "loss:cross_entropy", 20, vocab_size=vocab_size // run.tp, exponentials=exponentials)
    yield _with_quack(job) if exponentials else job


def _adam_jobs(run: _Run) -> Iterator[CompileJob]:
    yield run.job("Adam", "adam:adam_step", 3)


def _residual_branch_jobs(run: _Run) -> Iterator[CompileJob]:
    """Yield the job that every fused layer needs."""
    rank = max(run.lora_ranks("linear_proj", "linear_fc2", "out_proj", "fc2_latent_proj"))
    has_post_norm = architecture.has_post_norms(run.model)
    yield run.job("norm and residual", "dense:residual_branch", 4, rank=rank, has_post_norm=has_post_norm)


def _mlp_jobs(run: _Run) -> Iterator[CompileJob]:
    yield from _residual_branch_jobs(run)
    assert run.model.ffn_hidden_size is not None
    width = run.model.ffn_hidden_size // run.tp
    ranks = run.lora_ranks("linear_fc1", "linear_fc2")
    is_plain = not (any(ranks) or run.model.add_bias_linear or architecture.has_post_norms(run.model))
    if run.has("fused_products") and activation_of(run.model) == SWIGLU and is_plain:
        yield _with_quack(run.job("SwiGLU in GEMMs", "dense:swiglu", 25, width=width))
    else:
        yield run.job(
            "MLP", "dense:feed_forward", 5, width=width, activation=run.activation, ranks=ranks, weighted=False
        )


def _gdn_jobs(run: _Run) -> Iterator[CompileJob]:
    yield from _residual_branch_jobs(run)
    model = run.model
    shards = run.tp * model.context_parallel_size
    sizes = {
        "key_heads": model.linear_num_key_heads // shards,
        "value_heads": model.linear_num_value_heads // shards,
        "head_dim": model.linear_key_head_dim,
    }
    yield run.job("GDN", "mixers:gdn", 6, **sizes)


def _attention_jobs(run: _Run) -> Iterator[CompileJob]:
    yield from _residual_branch_jobs(run)
    model = run.model
    query_groups = max(model.num_query_groups // run.tp, 1)
    has_rope = model.position_embedding_type in ("rope", "yarn")
    rotary_dim = int(model.kv_channels * model.rotary_percent) if has_rope else 0
    sizes = {
        "query_groups": query_groups,
        "queries_per_group": model.num_attention_heads // run.tp // query_groups,
        "head_dim": model.kv_channels,
        "gated": bool(model.attention_output_gate),
        "qk_norm": bool(model.qk_layernorm),
        "rotary_pairs": math.ceil(rotary_dim / 2),
    }
    yield run.job("attention", "mixers:attention", 4, **sizes)


def _short_attention_jobs(run: _Run) -> Iterator[CompileJob]:
    model = run.model
    shards = run.tp * model.context_parallel_size
    sizes = {
        "heads": model.num_attention_heads // shards,
        "kv_heads": max(model.num_query_groups // shards, 1),
        "head_dim": architecture.head_size(model),
        "has_sinks": model.softmax_type != "vanilla",
    }
    yield run.job("short attention", "mixers:short_attention", 10, **sizes)


def _scan_jobs(run: _Run) -> Iterator[CompileJob]:
    model = run.model
    heads = model.mamba_num_heads or 2 * model.hidden_size // model.mamba_head_dim
    sizes = {
        "heads": heads // run.tp,
        "head_dim": model.mamba_head_dim,
        "groups": model.mamba_num_groups // run.tp,
        "state_dim": model.mamba_state_dim,
    }
    yield run.job("Mamba", "mixers:mamba", 15, **sizes)


def _moe_jobs(run: _Run) -> Iterator[CompileJob]:
    yield from _residual_branch_jobs(run)
    model = run.model
    ranks = run.lora_ranks("linear_fc1", "linear_fc2")
    routing = {"experts": model.num_moe_experts, "top_k": model.moe_router_topk}
    if not unsupported_router_setting(model):
        yield run.job("router", "router:fused_router", 6, **routing, **_router_options(model))
    if model.moe_shared_expert_intermediate_size:
        shared = {
            "width": model.moe_shared_expert_intermediate_size // run.tp,
            "weighted": bool(model.moe_shared_expert_gate),
        }
        yield run.job("shared expert", "dense:feed_forward", 5, activation=run.activation, ranks=ranks, **shared)
    if getattr(run.config.peft, "normalize_moe_lora", False):
        ranks = [rank // model.moe_router_topk for rank in ranks]
    sizes = {"width": model.moe_ffn_hidden_size, "ep_size": model.expert_model_parallel_size, **routing}
    sizes["biases"] = bool(model.add_bias_linear)
    if model.moe_latent_size:
        sizes["latent_size"] = model.moe_latent_size
        latent_ranks = run.lora_ranks("fc1_latent_proj", "fc2_latent_proj")
        yield run.job(
            "latent projections", "dense:latent_projections", 2, width=model.moe_latent_size, ranks=latent_ranks
        )
    yield run.job("experts", _experts_target(run), 10, activation=run.activation, ranks=ranks, **sizes)


def _experts_target(run: _Run) -> str:
    if run.model.expert_model_parallel_size == 1:
        return "experts:without_dispatcher"
    if run.components.get("dispatcher", "alltoall") == "alltoall":
        return "experts:with_all_to_all"
    return "experts:with_any_dispatcher"


def _router_options(model: ModelConfig) -> dict[str, Any]:
    sigmoid = model.moe_router_score_function == "sigmoid"
    aux_loss_type = model.moe_router_load_balancing_type
    return {
        "sigmoid": sigmoid,
        "normalized": model.moe_router_topk > 1 if sigmoid else not model.moe_router_pre_softmax,
        "expert_bias": bool(model.moe_router_enable_expert_bias),
        "aux_loss_type": aux_loss_type if aux_loss_type != "none" and model.moe_aux_loss_coeff else None,
        "per_token_loss": bool(model.calculate_per_token_loss),
        "groups": model.moe_router_num_groups if limits_groups(model) else 1,
        "top_groups": model.moe_router_group_topk if limits_groups(model) else 1,
    }


_JOBS: dict[str, Callable[[_Run], Iterator[CompileJob]]] = {
    "fused_loss": _loss_jobs,
    "fused_adam": _adam_jobs,
    "short_attention": _short_attention_jobs,
    "fused_mlp": _mlp_jobs,
    "fused_gdn": _gdn_jobs,
    "fused_attention": _attention_jobs,
    "fused_mamba": _residual_branch_jobs,
    "fused_scan": _scan_jobs,
    "fused_experts": _moe_jobs,
}


def compile_jobs_of(speedup: str) -> Callable[[Machine, Config, Mapping[str, str]], list[CompileJob]] | None:
    """Return the value for that speedup's field `compile_jobs`."""
    return partial(_list_jobs_on_gpus, speedup) if speedup in _JOBS else None


def list_jobs(speedup: str, config: Config, components: Mapping[str, str]) -> list[CompileJob]:
    if speedup not in _JOBS:
        return []
    jobs = list(_JOBS[speedup](_Run(config, components)))
    # A run in FP8 needs the BF16 jobs too, since its first and last layers may stay in BF16.
    if rules.precision(config).fp8:
        jobs += [_fp8_variant(job) for job in jobs if job.target.startswith(_TARGETS_WITH_GEMMS)]
    return jobs


def _fp8_variant(job: CompileJob) -> CompileJob:
    arguments = {**job.arguments, "setting": {**job.arguments["setting"], "fp8_gemms": True}}
    return replace(job, name=f"{job.name} in FP8", arguments=arguments, seconds=job.seconds + 10)


def _list_jobs_on_gpus(
    speedup: str, machine: Machine, config: Config, components: Mapping[str, str]
) -> list[CompileJob]:
    if speedup == "short_attention" and not has_own_kernels(machine, architecture.head_size(config.model)):
        return []
    return list_jobs(speedup, config, components) if machine.hardware.is_gpu else []
