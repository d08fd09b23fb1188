"""Tune a Hugging Face model on GSM8K with `megaplug train`, and judge the result by transformers alone.

    python examples/finetune_gsm8k.py train.jsonl --out runs/gsm8k

train.jsonl is GSM8K's training set (Cobbe et al., 2021; MIT licence), gzipped or not. On a CPU, add --problems 500.
"""

import argparse
import gzip
import json
import random
import subprocess
import sys
from pathlib import Path

type Problem = dict[str, str]
ASKED, MOST_TOKENS = 8, 400


def read_problems(file: Path) -> list[Problem]:
    with (gzip.open if file.suffix == ".gz" else open)(file, "rb") as lines:
        problems = [json.loads(line) for line in lines if line.strip()]
    random.Random(0).shuffle(problems)
    return problems


def judge(name: str, problems: list[Problem]) -> tuple[float, int]:
    """The mean loss on the answers' tokens, and how many of its own first answers give a result and then stop."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    questions = [[{"role": "user", "content": each["question"]}] for each in problems]
    total, count = 0.0, 0
    for question, problem in zip(questions, problems, strict=True):
        start = len(tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"])
        ids = tokenizer.apply_chat_template([*question, {"role": "assistant", "content": problem["answer"]}])[
            "input_ids"
        ]
        tokens = torch.tensor(ids[: ids.index(tokenizer.eos_token_id, start) + 1], device=model.device)
        with torch.no_grad():
            logits = model(tokens[None, :-1], logits_to_keep=len(tokens) - start).logits[0]
        total += float(torch.nn.functional.cross_entropy(logits, tokens[start:], reduction="sum"))
        count += len(logits)
    asked = tokenizer.apply_chat_template(
        questions[:ASKED], add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    answers = model.generate(**asked.to(model.device), max_new_tokens=MOST_TOKENS, do_sample=False)
    texts = tokenizer.batch_decode(answers[:, asked["input_ids"].shape[1] :])
    return total / count, sum(tokenizer.eos_token in text.partition("####")[2] for text in texts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for `megaplug train`")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--problems", type=int, help="to train on (default: all the others)")
    parser.add_argument("--steps", type=int, help="default: one epoch")
    parser.add_argument("--seq-length", type=int, help="default: fitted to the data")
    parser.add_argument("--held-out", type=int, default=64, help="problems that training never sees")
    given = parser.parse_intermixed_args()

    problems = read_problems(given.gsm8k)
    held_out, training = problems[: given.held_out], problems[given.held_out :][: given.problems]
    data, run = given.out / "problems.jsonl", given.out / "run"
    given.out.mkdir(parents=True, exist_ok=True)
    data.write_text("".join(json.dumps(problem) + "\n" for problem in training))
    sizes = {"train.train_iters": given.steps, "model.seq_length": given.seq_length}
    words = [given.model, data, *(f"{key}={value}" for key, value in sizes.items() if value), *given.overrides]
    command = [sys.executable, "-m", "core_hooks", "train", *words, "--out", run]
    if status := subprocess.run(command, check=False).returncode:
        sys.exit(status)

    before, after = (judge(name, held_out) for name in (given.model, str(run / "model")))
    print(f"Loss on the answers of {len(held_out)} held-out problems: {before[0]:.4f} -> {after[0]:.4f}")
    print(f"Of {ASKED} answers, those that give a result after #### and stop: {before[1]} -> {after[1]}")
    sys.exit(0 if after[0] < before[0] else "The loss did not fall.")


if __name__ == "__main__":
    main()
