"""Runs where Bridge is imported: our answers beside Core's own, for any world size, in one process."""

import contextlib

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.enums import AttnBackend
from sample_configs import make, resolved
from torch.testing._internal.distributed.fake_pg import FakeStore

import megaplug_cpu
from core_hooks.check.layout.problems import layout_problems
from core_hooks.estimate.memory.estimate import estimate_memory
from megaplug_nemotron.upstream import build_without_mamba_ssm
from megaplug_qwen35.upstream import build_without_fla


@contextlib.contextmanager
def as_rank(rank, world, model):
    """PyTorch's fake backend has real groups and no peers."""
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world)
    try:
        parallel_state.initialize_model_parallel(
            model.tensor_model_parallel_size,
            model.pipeline_model_parallel_size,
            model.virtual_pipeline_model_parallel_size,
            context_parallel_size=model.context_parallel_size,
            expert_model_parallel_size=model.expert_model_parallel_size,
            expert_tensor_parallel_size=model.expert_tensor_parallel_size,
            create_gloo_process_groups=False,
        )
        tensor_parallel.model_parallel_cuda_manual_seed(1)
        yield
    finally:
        parallel_state.destroy_model_parallel()
        torch.distributed.destroy_process_group()


def build_stage(model, stage):
    pp, vp = model.pipeline_model_parallel_size, model.virtual_pipeline_model_parallel_size
    groups = ProcessGroupCollection.use_mpu_process_groups()
    if hasattr(model, "provide"):
        model._pg_collection = groups
        return [model.provide(pre_process=stage == 0, post_process=stage == pp - 1)]
    builder = model.get_builder_cls()(model)
    return [builder.build_model(groups, vp_stage=each) for each in (range(vp) if vp else [None])]


def build(config, world):
    """For each pipeline stage, the (size, trainable) of every parameter on one of its ranks."""
    build_without_fla()
    build_without_mamba_ssm()
    model, stages = config.model, []
    pp = model.pipeline_model_parallel_size
    for stage in range(pp):
        with as_rank(stage * world // pp, world, model):
            chunks = build_stage(model, stage)
            chunks = config.peft(chunks) if config.peft else chunks
            stages.append([(each.numel(), each.requires_grad) for chunk in chunks for each in chunk.parameters()])
    return stages


def on_cpu(model, settings):
    config = make(model, {"model.gdn_kernel_backend": "torch", **settings})
    config.model.attention_backend = AttnBackend.auto  # Core allows one choice in a process
    megaplug_cpu.adapt(config)
    return config


def verdicts(cases):
    """Our problems, and what Bridge and Core raise as they resolve and build the same config."""
    results = []
    for model, world, settings in cases:
        config, refusal = on_cpu(model, settings), None
        problems = layout_problems(config, world)
        try:
            build(resolved(config, world), world)
        except (AssertionError, ValueError, RuntimeError) as error:
            refusal = repr(error)
        results.append({"problems": problems, "refusal": refusal})
    return results


def counts(cases):
    results = []
    for model, world, settings in cases:
        config = resolved(on_cpu(model, settings), world)
        results.append({"estimate": estimate_memory(config, world), "stages": build(config, world)})
    return results
