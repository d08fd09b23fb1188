"""Time a GRPO step and its parts, beside trl's with colocated vLLM, on one GPU of 80 GB.

    python speed.py MODEL train.jsonl --out DIR [--lora] [--trl-python PYTHON]

The file is GSM8K's. PYTHON has trl, datasets, PEFT, vLLM and Liger, and for Qwen3.5 also FLA and causal-conv1d.
trl's engine gets megaplug's settings, but it sleeps only with --trl-sleep. It reads MODEL itself, so a Qwen3.5 must be
in its released layout. With random weights, nearly every answer has the full length.
It prints a line of JSON for each side, with the medians from the third step on.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

ANSWERS_PER_PROMPT = 8
LORA_RANK = 32
WARM_UP = 2
SHARED_VLLM_OPTIONS = [
    "kv_cache_memory_bytes",
    "max_num_seqs",
    "max_num_batched_tokens",
    "compilation_config",
    "gdn_prefill_backend",
    "language_model_only",
]

type Steps = list[dict[str, float]]


def parity(completion_ids: list[list[int]], **others: Any) -> list[float]:
    """This reward costs no time, and differs within a group even with random weights."""
    return [float(sum(ids) % 2) for ids in completion_ids]


def time_megaplug(options: argparse.Namespace) -> Steps:
    import torch

    from megaplug_rl.engines.vllm.cache import Cache
    from megaplug_rl.engines.vllm.options import llm_options

    is_gpu = torch.cuda.is_available()
    run = options.out / "megaplug"
    overrides = f"""dataset.prompts_per_step={options.prompts} dataset.answers_per_prompt={ANSWERS_PER_PROMPT}
        dataset.max_answer_tokens={options.tokens} dataset.validation_proportion=0 train.train_iters={options.steps}
        checkpoint.save=null generator={"vllm" if is_gpu else "transformers"}"""
    command = [sys.executable, "-m", "core_hooks", "train", options.model, str(options.data), "--out", str(run)]
    lora = ["--lora", str(LORA_RANK)] if options.lora else []
    subprocess.run([*command, "--reward", f"{__file__}:parity", *overrides.split(), *lora], check=True, stdout=2)
    if is_gpu:
        gib, rows = re.findall(r"cache has (\S+) GiB, for up to (\d+)", (run / "bridge.log").read_text())[0]
        engine = llm_options(Cache(size=int(float(gib) * 2**30), max_sequences=int(rows)), is_gpu=True)
        (options.out / "vllm.json").write_text(json.dumps({name: engine.get(name) for name in SHARED_VLLM_OPTIONS}))
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [
        {"step": line["seconds"], "handover": line["handover_seconds"], "generation": line["generation_seconds"]}
        for line in lines
    ]


def time_trl(options: argparse.Namespace) -> Steps:
    """On a CPU, trl generates with transformers. That only shows that this script works."""
    import peft
    import torch
    import trl
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl.generation import vllm_generation

    is_gpu = torch.cuda.is_available()
    answers = options.prompts * ANSWERS_PER_PROMPT
    config = trl.GRPOConfig(
        output_dir=str(options.out / "trl"),
        model_init_kwargs={"dtype": "auto"},
        max_steps=options.steps,
        num_generations=ANSWERS_PER_PROMPT,
        max_completion_length=options.tokens,
        per_device_train_batch_size=options.trl_batch,
        gradient_accumulation_steps=answers // options.trl_batch,
        gradient_checkpointing=False,
        bf16=is_gpu,
        use_cpu=not is_gpu,
        use_liger_kernel=is_gpu,
        use_vllm=is_gpu,
        vllm_mode="colocate",
        vllm_max_model_length=1024,
        vllm_enable_sleep_mode=options.trl_sleep,
        vllm_importance_sampling_mode="token_truncate",
        save_strategy="no",
        report_to=[],
    )
    questions = [json.loads(line)["question"] for line in options.data.read_text().splitlines()]
    data = Dataset.from_list([{"prompt": [{"role": "user", "content": question}]} for question in questions])
    adapter = peft.LoraConfig(r=LORA_RANK, target_modules="all-linear") if options.lora else None
    steps: Steps = []

    def now() -> float:
        if is_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    class Timer(TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            steps.append(defaultdict(float, step=-now(), handover=0))

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            steps[-1]["step"] += now()

    def timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = now()
            result = function(*args, **kwargs)
            steps[-1][part] += now() - start
            return result

        return call

    if is_gpu:
        shared = json.loads((options.out / "vllm.json").read_text())
        build_engine = vllm_generation.LLM
        vllm_generation.LLM = lambda **own: build_engine(**own | shared)
    # For a release with a vision tower, trl would otherwise load the processor of images too.
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    trainer = trl.GRPOTrainer(
        options.model, parity, config, data, processing_class=tokenizer, callbacks=[Timer()], peft_config=adapter
    )
    if is_gpu:
        engine = trainer.vllm_generation
        engine.sync_weights = timed("handover", engine.sync_weights)
        engine.generate = timed("generation", engine.generate)
    else:
        trainer._generate_single_turn = timed("generation", trainer._generate_single_turn)
    trainer.train()
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--trl-python", default=sys.executable)
    parser.add_argument("--trl-batch", type=int, default=32, help="the answers in one of trl's micro-batches")
    parser.add_argument("--trl-sleep", action="store_true", help="for an engine that does not fit beside trl's step")
    parser.add_argument(
        "--side", choices=["megaplug", "trl"], help="run only this side; trl needs the DIR of megaplug's"
    )
    options = parser.parse_args()

    if not options.side:
        # A package that trl's side lacks should show before megaplug's side has taken its minutes.
        subprocess.run([options.trl_python, "-c", "import datasets, peft, trl"], check=True)
        for side, python in (("megaplug", sys.executable), ("trl", options.trl_python)):
            subprocess.run([python, __file__, *sys.argv[1:], "--side", side], check=True)
        return
    steps = (time_megaplug if options.side == "megaplug" else time_trl)(options)[WARM_UP:]
    seconds = {part: statistics.median(step[part] for step in steps) for part in steps[0]}
    seconds["not_generation"] = statistics.median(step["step"] - step["generation"] for step in steps)
    print(json.dumps({"side": options.side} | seconds), flush=True)


if __name__ == "__main__":
    main()
