"""Stage 5 of planning: estimate the memory, and check that the GPUs can run the job."""

from dataclasses import replace
from typing import Any

from core_hooks.check.fp8 import fp8_problems, fp8_warnings
from core_hooks.config.components import Backends
from core_hooks.config.offload import OFFLOAD_SLOT
from core_hooks.estimate.components import memory_reviser, uses_token_budget
from core_hooks.estimate.job import Job, read_job
from core_hooks.estimate.memory.estimate import estimate_memory, ways_to_save_memory
from core_hooks.estimate.node import cpu_memory_gib, ranks_per_node
from core_hooks.plan.base_weights import weight_format
from core_hooks.plan.engine_memory import beyond_training_peak, engine_memory, freed_between_steps
from core_hooks.plan.findings import Findings, has_trained
from core_hooks.plan.plan import Plan

SAFE_MEMORY_SHARE = 0.95
"""Above this share of a GPU's memory, the CUDA context and buffers that the estimate leaves out may not fit."""

_LEAST_SPARE_GIB = 1.5
"""The CUDA context and one NCCL communicator take most of this, however small the GPU is."""

_UNCOUNTED_GIB = {"lora": 4, "full": 6.5}
"""An engine that grows leaves this much for the trainer's CUDA context, and for pages that its allocator cannot free.
On an H100, those took 1.5 GiB in a 9B's LoRA, and 3.9 in a 1.7B's full training."""

_NCCL_GIB = 4
"""With several ranks, it leaves this much more."""

_RESUME_MARGIN = 1.15
"""A run that has saved a step has fitted once, so its estimate may exceed the GPU's memory by this factor."""


def safe_gib(capacity_gib: float, share: float = SAFE_MEMORY_SHARE) -> float:
    """Return the largest estimate that leaves room on such a GPU for what is not estimated."""
    return min(capacity_gib * share, capacity_gib - _LEAST_SPARE_GIB)


def size_memory(plan: Plan) -> Plan:
    """Return the plan with its `memory`. It also checks FP8, which is the other demand on the kind of GPU."""
    if not plan.is_resolved:
        return plan
    findings = Findings()
    findings.problems.extend(fp8_problems(plan.config, plan.machine.hardware, plan.components.provider))
    findings.warnings.extend(fp8_warnings(plan.config))

    capacity = plan.machine.hardware.memory_gib
    if not capacity:
        return plan.with_findings(findings)
    memory = estimate_plan_memory(plan)
    if memory is None:
        findings.warnings.append("The memory of this kind of model cannot be estimated.")
        return plan.with_findings(findings)
    if memory["vocabulary"] is None:
        findings.warnings.append("The vocabulary is unknown, so the memory estimate lacks embeddings and logits.")
    _check_cpu_memory(plan, memory, findings)
    memory_problem = _check_gpu_memory(plan, memory, capacity, findings)
    return replace(plan, memory=memory, memory_problem=memory_problem).with_findings(findings)


def job_of(plan: Plan, backends: Backends) -> Job | None:
    """Return the job that the estimates read, for a resolved plan with these backends."""
    revise = memory_reviser(plan.machine, plan.config, backends)
    return read_job(plan.config, plan.world_size, revise, plan.components.provider)


def estimate_plan_memory(plan: Plan) -> dict[str, Any] | None:
    """Return `estimate_memory` for a resolved plan, as its components revise it."""
    revise = memory_reviser(plan.machine, plan.config, plan.components.backends)
    memory = estimate_memory(plan.config, plan.world_size, revise, plan.components.provider)
    if memory and (engine := engine_memory(plan.request, plan.config, plan.components, plan.machine)):
        memory["engine"] = beyond_training_peak(engine, memory, revise)
        memory["total"] += memory["engine"]
    return memory


def engine_room_gib(plan: Plan) -> float:
    """Return the GPU memory that is left for an awake engine, beside the training state and the sleeping engines."""
    capacity = plan.machine.hardware.memory_gib
    engine = engine_memory(plan.request, plan.config, plan.components, plan.machine)
    if not (capacity and engine and plan.memory) or plan.request.share_gpus:
        return 0
    revise = memory_reviser(plan.machine, plan.config, plan.components.backends)
    held = plan.memory["total"] - plan.memory["engine"] - freed_between_steps(plan.memory, revise)
    margin = _UNCOUNTED_GIB["lora" if plan.config.peft else "full"] + (_NCCL_GIB if plan.world_size > 1 else 0)
    return max(0, capacity - held - engine.asleep - margin)


def _check_cpu_memory(plan: Plan, memory: dict[str, Any], findings: Findings) -> None:
    needed = memory["host"] * ranks_per_node(plan.machine, plan.world_size)
    available = cpu_memory_gib(plan.machine)
    if needed <= available:
        return
    if OFFLOAD_SLOT in plan.components.backends and not plan.request.ignore_memory:
        # Pinned memory cannot be swapped out, so this run would bring the node down.
        findings.problems.append(
            f"Offload needs about {needed:.0f} GiB of this node's memory, which has {available:.0f}. "
            "Raise model.recompute_num_layers, shorten the rows, or use more nodes. --ignore-memory tries anyway."
        )
    elif plan.config.optimizer.optimizer_cpu_offload:
        findings.warnings.append(
            f"Optimizer offload needs about {needed:.0f} GiB of this node's memory, which has {available:.0f}. "
            "Lower optimizer.optimizer_offload_fraction, or use more nodes."
        )


def _check_gpu_memory(plan: Plan, memory: dict[str, Any], capacity: float, findings: Findings) -> str | None:
    """Add a problem if the job does not fit, and return it too. Add a warning if the job barely fits."""
    total = memory["total"]
    summary = f"Each GPU needs about {total:.1f} GiB, and has {capacity:.1f}."
    remedy = _memory_remedy(plan, memory, capacity)
    limit = capacity * _RESUME_MARGIN if has_trained(plan.request, plan.config) else capacity
    if total > limit and not plan.request.ignore_memory:
        problem = f"{summary} {remedy} --ignore-memory tries anyway."
        findings.problems.append(problem)
        return problem
    if total > safe_gib(capacity):
        findings.warnings.append(f"{summary} With the CUDA context and buffers, it may run out. {remedy}")
    return None


def _memory_remedy(plan: Plan, memory: dict[str, Any], capacity: float) -> str:
    config = plan.config
    backends = plan.components.backends
    state_gib = memory["weights"] + memory["gradients"] + memory["optimizer"]
    engine = engine_memory(plan.request, config, plan.components, plan.machine)
    if engine and memory["engine"] > engine.asleep:
        advice = f"Spread that state over more GPUs, or {'take larger ones' if config.peft else 'train LoRA'}."
        if engine.awake > capacity:
            advice = "An engine is not split over GPUs, so choose a smaller model or teacher, or a larger GPU."
        return (
            f"Each GPU's engine takes {engine.awake:.1f} for a whole model and its KV cache, beside "
            f"{state_gib:.1f} of training state. {advice}"
        )
    if state_gib <= capacity:
        return ways_to_save_memory(config, uses_token_budget(plan.machine, config, backends))
    # Shorter rows and recompute only save activations, so they cannot help here.
    has_fp8_copies = config.model.fp8 and not config.model.fp8_param and not weight_format(backends)
    weights = "weights with their FP8 copies" if has_fp8_copies else "weights"
    return f"The {weights}, gradients and optimizer alone take {state_gib:.1f}, so spread the model over more GPUs."
