"""What the runs are compared with: trl's trainers, and sums over a whole vocabulary. Runs where Bridge is imported."""

import json
from pathlib import Path
from types import SimpleNamespace

import torch
from datasets import Dataset
from rl_spies import arbitrary
from transformers import AutoModelForCausalLM, AutoTokenizer

RATE = 1e-3


def recorded_steps(folder):
    """Return each step's [prompt, answer, log-probabilities] of all ranks, in order."""
    by_rank = [map(json.loads, file.read_text().splitlines()) for file in sorted(Path(folder).glob("answers-*.jsonl"))]
    return [[row for rows in step for row in rows] for step in zip(*by_rank, strict=True)]


def train_with_trl(model, folder, settings, teacher=None):
    """Plain gradient descent on the answers that our run recorded. Returns trl's log of each step."""
    import trl

    steps = recorded_steps(folder)
    common = {
        "output_dir": f"{folder}/trl",
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "per_device_train_batch_size": len(steps[0]) // 2,
        "gradient_accumulation_steps": 2,
        "max_steps": len(steps),
        "optim": "sgd",
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 1e9,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
    }
    policy = AutoModelForCausalLM.from_pretrained(model, experts_implementation="eager")
    data = {
        "train_dataset": Dataset.from_list([{"prompt": "unused"}] * sum(map(len, steps))),
        "processing_class": AutoTokenizer.from_pretrained(model),
    }

    def replay(prompts, trainer):
        columns = map(list, zip(*steps[trainer.state.global_step], strict=True))
        return dict(zip(("prompt_ids", "completion_ids", "logprobs"), columns, strict=True))

    if teacher:
        teacher = AutoModelForCausalLM.from_pretrained(teacher, experts_implementation="eager")
        trainer = trl.DistillationTrainer(policy, teacher, args=trl.DistillationConfig(**common, **settings), **data)
        trainer._tokenize_prompts = lambda prompts: (replay(prompts, trainer)["prompt_ids"], None, {})
        trainer._generate_single_turn = lambda prompts, *others: replay(prompts, trainer)["completion_ids"]
    else:
        config = trl.GRPOConfig(
            vllm_importance_sampling_mode="token_truncate", router_aux_loss_coef=0, **common, **settings
        )
        trainer = trl.GRPOTrainer(policy, arbitrary, config, rollout_func=replay, **data)
        # trl corrects for the sampler only if that is vLLM.
        trainer.use_vllm = True
        trainer.vllm_generation = SimpleNamespace(sync_weights=lambda: None)
        trainer._last_loaded_step = -1
    with torch.enable_grad():
        trainer.train()
    policy.save_pretrained(f"{folder}/trl")
    return trainer.state.log_history[: len(steps)]


@torch.enable_grad()
def estimated_and_exact_kl(top_k):
    """Return the value and the gradient of our estimate, averaged over a sampler's tokens, and those of the KL."""
    from megaplug_rl.training.distill import Distill

    torch.manual_seed(0)
    logits = torch.randn(7, dtype=torch.float64, requires_grad=True)
    student = logits.log_softmax(0)
    teacher = torch.randn(7, dtype=torch.float64).log_softmax(0)
    sampler = (student.detach() + 0.2 * torch.randn(7)).log_softmax(0)
    top = teacher.topk(top_k)
    batch = {
        "labels": torch.arange(7)[None],
        "sampler_log_probs": sampler[None],
        "teacher_log_probs": teacher[None],
        "teacher_top_ids": top.indices.expand(1, 7, -1),
        "teacher_top_log_probs": top.values.expand(1, 7, -1),
        "token_log_probs": student[top.indices].expand(1, 7, -1),
        "entropy": torch.zeros(1, 7),
    }
    draws = [Distill()(batch | {"loss_mask": mask[None]}, student[None])[0] for mask in torch.eye(7)]
    losses = [torch.stack(draws) @ sampler.exp(), student.exp() @ (student - teacher)]
    return [[loss.item(), *torch.autograd.grad(loss, logits, retain_graph=True)[0].tolist()] for loss in losses]


def engine_room(words, on, share_gpus=False):
    """Return the room that a LoRA run gives its engine, and the run's memory estimate."""
    from dataclasses import replace

    from core_hooks import Hardware, Machine
    from core_hooks.plan.build import plan_without_data  # noqa: TID251
    from core_hooks.plan.memory import engine_room_gib  # noqa: TID251
    from core_hooks.request.request import Request  # noqa: TID251

    hardware = Hardware.parse(on)
    request = replace(Request.create("hf_peft_config", words), share_gpus=share_gpus)
    plan = plan_without_data(request, Machine.described(hardware), ranks=hardware.count)
    return engine_room_gib(plan), plan.memory
