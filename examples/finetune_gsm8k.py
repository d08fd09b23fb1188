"""From weights to weights: pack GSM8K, fine-tune a Hugging Face model, export it, and judge it by transformers alone.

    python examples/finetune_gsm8k.py train.jsonl --out runs/gsm8k

train.jsonl is GSM8K's training set (Cobbe et al., 2021; MIT licence), gzipped or not. The defaults suit a CPU.
"""

import argparse
import gzip
import json
import random
import subprocess
import sys
from pathlib import Path

type Chat = list[dict[str, str]]


def megaplug(*words: object) -> None:
    if status := subprocess.run([sys.executable, "-m", "core_hooks", *map(str, words)], check=False).returncode:
        sys.exit(status)


def read_chats(file: Path) -> list[Chat]:
    with (gzip.open if file.suffix == ".gz" else open)(file, "rb") as lines:
        problems = [json.loads(line) for line in lines if line.strip()]
    random.Random(0).shuffle(problems)
    return [
        [{"role": "user", "content": each["question"]}, {"role": "assistant", "content": each["answer"]}]
        for each in problems
    ]


def answer_loss(name: str, chats: list[Chat]) -> tuple[float, int]:
    """The mean loss on the answers' tokens, one conversation at a time, and how many there are."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    total, count = 0.0, 0
    for chat in chats:
        start = len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"])
        ids = tokenizer.apply_chat_template(chat)["input_ids"]
        tokens = torch.tensor(ids[: ids.index(tokenizer.eos_token_id, start) + 1], device=model.device)
        with torch.no_grad():
            logits = model(tokens[None, :-1], logits_to_keep=len(tokens) - start).logits[0]
        total += float(torch.nn.functional.cross_entropy(logits, tokens[start:], reduction="sum"))
        count += len(logits)
    return total / count, count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for `megaplug run`")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--seq-length", type=int, default=512)
    parser.add_argument("--held-out", type=int, default=64, help="problems that training never sees")
    given = parser.parse_intermixed_args()

    chats = read_chats(given.gsm8k)
    held_out, training = chats[: given.held_out], chats[given.held_out :]
    raw, packed, run, exported = (given.out / name for name in ("chats.jsonl", "packed", "run", "model"))
    given.out.mkdir(parents=True, exist_ok=True)
    raw.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in training))
    if not packed.exists():
        megaplug("data", "pack", raw, "--tokenizer", given.model, "--seq-length", given.seq_length, "--out", packed)
    settings = {
        "hf_model": given.model,
        "dataset.packed_train_data_path": f"'{packed}'",
        "model.seq_length": given.seq_length,
        "train.train_iters": given.steps,
        "train.global_batch_size": 2,
        "optimizer.lr": 1e-4,
    }
    words = [f"{key}={value}" for key, value in settings.items()]
    megaplug("run", "hf_sft", "--plugin", Path(__file__).with_name("hf_sft.py"), *words, *given.overrides, "--out", run)
    if not exported.exists():
        megaplug("export", run, "--out", exported)

    (before, count), (after, _) = (answer_loss(name, held_out) for name in (given.model, str(exported)))
    print(f"Loss on the {count:,} answer tokens of {len(held_out)} held-out problems: {before:.4f} -> {after:.4f}")
    sys.exit(0 if after < before else "The loss did not fall.")


if __name__ == "__main__":
    main()
