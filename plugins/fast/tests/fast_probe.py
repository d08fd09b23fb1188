"""A plugin for the layout tests: toys that start from the same weights anywhere, and a record of each step.

Every step gets newly drawn weights. Each rank writes its per-token losses, its gradients and its routers' tallies to
PROBE_OUT. A rank has the same share of the model on the CPU and on a GPU, so the records are compared rank by rank.
"""

import os
import re
import runpy
import zlib
from functools import partial
from pathlib import Path

from core_hooks import ModelProvider, Recipe, Speedup, hookimpl
from core_hooks.builtin.speedups import BRIDGE_SPEEDUPS  # noqa: TID251
from megaplug_nemotron import plugin as nemotron
from megaplug_qwen35 import plugin as qwen

VOCABULARY = 384
TARGETS = ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2", "in_proj", "out_proj"]
MAMBA = {"D": 1, "dt_bias": -3, "A_log": 0}
"""Near Mamba's own start. With no skip and long steps, a few tokens' outputs cancel, and the norm magnifies their
rounding until it is most of the error, for stock too."""

CHUNKS, LOSSES, DRAWN = [], [], []


def qwen_toy(name, folder):
    from megatron.bridge import AutoBridge

    from megaplug_qwen35.model import text_config

    toy = text_config(name, num_hidden_layers=2, full_attention_interval=2, num_attention_heads=8)
    return AutoBridge.from_hf_config(toy).get_model_config()


def nano_toy(folder):
    from megaplug_nemotron.model import model_config

    model = model_config("nemotron_3_nano_tiny", None)
    model.hybrid_layer_pattern, model.num_layers = "ME*E", 4
    return model


def super_toy(folder):
    """Its latent differs from every other width, and its top-k is no power of two."""
    model = nano_toy(folder)
    model.moe_latent_size, model.moe_router_topk = 48, 3
    return model


GPT_TOYS = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1, "head_dim": 24},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 8},
    "gemma3_text": {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt_oss": {"num_local_experts": 8, "swiglu_limit": 0.5, "head_dim": 64},
    "glm45": {},
    "deepseek_v3": {"v_head_dim": 48},
}
"""These toys of tests/support/toy_families.py are `GPTModel`s, and get these changes. Their windows have 8 tokens."""


def gpt_toy(name, folder):
    from megatron.bridge import AutoBridge

    from core_hooks.builtin.huggingface import config_of  # noqa: TID251

    toy_config = runpy.run_path(Path(__file__).parents[3] / "tests/support/toy_families.py")["text_config"]
    return config_of(AutoBridge.from_hf_config(toy_config(name, **GPT_TOYS[name])))


@hookimpl
def megaplug_model_providers():
    for name in GPT_TOYS:
        speedups = ("probe", *BRIDGE_SPEEDUPS, "cpu_stand_ins")
        yield ModelProvider(name=f"toy_{name}", build=partial(gpt_toy, name), speedups=speedups)
    real = {each.name: each for plugin in (qwen, nemotron) for each in plugin.megaplug_model_providers()}
    for name, original, build in [
        ("dense", "qwen35_tiny", partial(qwen_toy, "qwen35_tiny")),
        ("moe", "qwen35_tiny_moe", partial(qwen_toy, "qwen35_tiny_moe")),
        ("nano", "nemotron_3_nano_tiny", nano_toy),
        ("super", "nemotron_3_nano_tiny", super_toy),
    ]:
        speedups = ("probe", *real[original].speedups, "cpu_stand_ins")
        yield ModelProvider(name=name, build=build, attention=real[original].attention, speedups=speedups)


def build(lora, config):
    from megatron.bridge.peft.lora import LoRA
    from megatron.bridge.training import setup

    model, tokenizer = config.model, config.tokenizer
    tokenizer.tokenizer_type, tokenizer.vocab_size = "NullTokenizer", VOCABULARY
    model.mtp_num_layers, model.calculate_per_token_loss, config.ddp.average_in_collective = None, True, False
    config.train.train_iters, config.validation.eval_iters, config.dataset.num_workers = 1, 0, 0
    config.optimizer.use_distributed_optimizer = config.ddp.use_distributed_optimizer = False  # whole gradients
    model.cross_entropy_loss_fusion, model.moe_shared_expert_overlap = False, False
    if model.num_moe_experts:
        model.moe_router_dtype, model.moe_aux_loss_coeff, model.expert_tensor_parallel_size = "fp32", 0.1, 1
        model.moe_router_load_balancing_type = (
            "seq_aux_loss" if model.moe_router_enable_expert_bias else "global_aux_loss"
        )
    model.gradient_accumulation_fusion = model.moe_permute_fusion = False
    if lora:
        config.peft = LoRA(target_modules=TARGETS, dim=8, alpha=12)
        setup._load_checkpoint_from_path = lambda **unused: None  # `fill` makes the weights


@hookimpl
def megaplug_recipes():
    recipe = partial(Recipe, model="dense", dataset="parquet_blend")
    yield recipe(name="full", build=partial(build, False))
    yield recipe(name="lora", task="peft", build=partial(build, True))


def fill(step):
    """Numbers that BF16 holds exactly. No adapter is zero, since that would hide half of its gradients."""
    import torch

    is_skewed = str(step) in os.environ.get("PROBE_SKEWED", "").split()
    for chunk in CHUNKS:
        groups = chunk.pg_collection
        for name, weight in [*chunk.named_parameters(), *chunk.named_buffers()]:
            if weight is chunk.shared_embedding_or_output_weight() and chunk.share_embeddings_and_output_weights:
                name = "embedding.word_embeddings.weight"
            is_rounded = 0 in weight.stride()  # `base_weights` leaves a placeholder, and keeps the random weights
            if not is_rounded and (isinstance(weight, torch.nn.Parameter) or name.endswith("expert_bias")):
                generator = torch.Generator().manual_seed(zlib.crc32(f"{name} {owner(name, groups)} {step}".encode()))
                weight.data.copy_(values(name, weight, generator, chunk.config, is_skewed).bfloat16())
    DRAWN.append(step)
    if long_step := os.environ.get("PROBE_LONG"):
        from megaplug_fast import rows

        rows.SHORT_SAMPLE = 0 if step == int(long_step) else 1024
    LOSSES.clear()


def owner(name, groups):
    """Ranks that hold copies of a parameter must draw the same numbers."""
    stage = 0 if "embedding" in name else groups.pp.rank()
    if ".experts." in name:
        return stage, "adapter" in name or groups.ep.rank()
    is_replicated = re.search(r"norm|router|gate_weight|latent_proj|(linear_proj|linear_fc2)\.(to_wrap\.)?bias", name)
    return stage, bool(is_replicated) or groups.tp.rank()


def values(name, weight, generator, config, is_skewed):
    """The embedding spells out each token's experts, the layers write little there, and the routers read that. So
    rounding changes no route.

    In the steps that PROBE_SKEWED lists, the first expert and the whole second half get no token.
    """
    import torch

    noise, experts = torch.randn(weight.shape, generator=generator), config.num_moe_experts
    if "embedding" in name and experts:
        allowed = torch.arange(1, experts // 2) if is_skewed else torch.arange(experts)
        draws = torch.rand(len(noise), len(allowed), generator=generator)
        if (config.moe_router_group_topk or 1) > 1:
            draws = within_groups(draws, config)
        picks = draws.topk(config.moe_router_topk).indices
        noise[:, :experts] = torch.zeros(len(noise), experts).scatter(1, allowed[picks], 12.0)
    if experts and re.search(r"(out_proj|linear_proj|linear_fc2)\.(?!adapter.linear_in)", name):
        noise[:experts] /= 4
    if "embedding" in name:
        return noise / 2
    if "router.bias" in name:
        return noise / 100
    if "router.weight" in name:
        return noise / 100 + torch.eye(*weight.shape) / 4
    if "norm" in name:
        return float(not config.layernorm_zero_centered_gamma) + noise / 10
    if (last := name.rpartition("mixer.")[2]) in MAMBA:
        return noise / 2 + MAMBA[last]
    if "expert_bias" in name:
        return noise / 100
    return noise * 0.4 * weight.size(-1) ** -0.5 if weight.dim() == 2 else noise / 2 - float("A_log" in name)


def within_groups(draws, config):
    """Put equally many experts of as many groups as the router takes above all others."""
    by_group = draws.unflatten(1, (config.moe_router_num_groups, -1))
    best = by_group.topk(config.moe_router_topk // config.moe_router_group_topk).values
    ratings = best.sum(2, keepdim=True)
    is_chosen = ratings >= ratings.topk(config.moe_router_group_topk, dim=1).values[:, -1:]
    return draws + (is_chosen & (by_group >= best[..., -1:])).flatten(1)


def note_losses(step):
    def noting(state, batches, model, *rest):
        if state.train_state.step not in DRAWN:
            fill(state.train_state.step)
        if (finalize := model.config.finalize_model_grads_func).func is not record:
            model.config.finalize_model_grads_func = partial(record, finalize)
        losses, loss = step(state, batches, model, *rest)
        if CHUNKS[-1].post_process:
            LOSSES.append((losses.detach().float() * loss.args[0]).flatten().cpu())
        return losses, loss

    return noting


def record(finalize, model, tokens, **options):
    import torch
    from megatron.core.transformer.moe.moe_logging import get_moe_metrics_tracker

    (chunk,) = CHUNKS
    found = {name: loads.clone() for name, loads in chunk.named_buffers() if name.endswith("local_tokens_per_expert")}
    found |= {name: entry.values.clone() for name, entry in get_moe_metrics_tracker()._metrics.items()}
    for tally in found.values():  # merging rows moves tokens between sequence-parallel ranks
        torch.distributed.all_reduce(tally, group=chunk.pg_collection.tp)
    finalize(model, tokens, **options)
    found |= {name: weight.main_grad for name, weight in chunk.named_parameters() if weight.requires_grad}
    found |= {"losses": torch.cat(LOSSES)} if LOSSES else {}
    file = Path(os.environ["PROBE_OUT"], f"{DRAWN[-1]}-{torch.distributed.get_rank()}.pt")
    torch.save({name: each.float().cpu().clone() for name, each in found.items()}, file)


def plain_short_attention(chunk):
    """What `short_attention` does around its kernel. A CPU lacks PyTorch's, and other tests run the plugin's own."""
    import torch

    from megaplug_fast.branches import short_attention as layer

    plain_attention = runpy.run_path(Path(__file__).with_name("fast_bench.py"))["plain_attention"]

    def attend(query, key, value, sinks, samples, scale, window):
        if not torch._C._len_torch_dispatch_stack():
            parts = zip(*(x.split(samples.cu_seqlens.diff().tolist()) for x in (query, key, value)), strict=True)
            return torch.cat([plain_attention(*sample, sinks, scale, window) for sample in parts])
        # An emulated graph is being captured. Like the kernel, this reads no value, and stops at `max_seqlen`.
        tokens = torch.arange(len(query))[:, None]
        starts = (samples.cu_seqlens * (samples.cu_seqlens <= tokens)).amax(1, keepdim=True)
        is_seen = (starts == starts.T) & (tokens - starts < samples.max_seqlen)
        return plain_attention(query, key, value, sinks, scale, window, is_seen)

    layer.attend = attend
    layer.install(chunk)


def plain_convolution(chunk):
    """Triton's interpreter takes seconds to walk along a row. Other tests run that kernel."""
    import torch

    from megaplug_fast.ops import delta_inputs, mamba
    from megaplug_nemotron.mamba import reference
    from megaplug_qwen35.gdn.reference import convolve

    def forward(x, taps, positions, keys):
        offsets = torch.nn.functional.pad((positions == 0).nonzero()[:, 0], (0, 1), value=len(x))
        *units, value = (
            convolve(x.flatten(1)[None], taps, offsets).view_as(x).split([keys, keys, x.size(1) - 2 * keys], 1)
        )
        units = [each * (each.square().sum(-1, True) + 1e-6).rsqrt() for each in units]
        return [*(each.repeat_interleave(value.size(1) // keys, 1) for each in units), value.contiguous()]

    def backward(x, taps, positions, keys, grads, grad_x):
        _, (into_x, into_taps) = torch.autograd.functional.vjp(
            lambda *both: tuple(forward(*both, positions, keys)), (x, taps.detach()), tuple(grads)
        )
        grad_x.copy_(into_x)
        return into_taps[None].contiguous()

    def channels(x, taps, bias, positions):
        samples = (positions == 0).cumsum(0)[None]
        return torch.nn.functional.silu(reference.convolve(x[None], taps[:, 0], samples)[0] + bias)

    def channels_backward(x, taps, bias, positions, grad, grad_x):
        inputs = (x, taps.detach(), bias.detach())
        _, (into_x, *others) = torch.autograd.functional.vjp(lambda *three: channels(*three, positions), inputs, grad)
        grad_x.copy_(into_x)
        return [each[None].contiguous() for each in others]

    mamba.convolve_channels, mamba.convolve_channels_backward = channels, channels_backward
    delta_inputs.convolve, delta_inputs.convolve_backward = forward, backward


def on_a_cpu(chunk):
    plain_convolution(chunk)
    plain_short_attention(chunk)


@hookimpl
def megaplug_speedups():
    yield Speedup(name="probe", install=CHUNKS.append, wrap_step=note_losses)
    yield Speedup(
        name="cpu_stand_ins",
        unavailable=lambda machine, config: "the real kernels run" if machine.hardware.is_gpu else None,
        install=on_a_cpu,
    )
