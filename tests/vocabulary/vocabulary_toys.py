"""Toys with new and never-trained tokens, and transformers as their judge. It runs where Bridge is imported."""

from itertools import pairwise
from pathlib import Path

import peft
import pyarrow.parquet
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn import functional

from megaplug_qwen35.model import text_config
from megaplug_qwen35.sizes import SAMPLE

BLANK = ["<|im_start|>", "<|im_end|>"]
ADDED = ["<calc>", "</calc>", "<unused>"]


def save_toy(folder, family="llama", tied=True, blank=True, added=True, width=32, pieces=(), dtype="float32"):
    """Return the size of its vocabulary, which is odd, and the ids of the blank and the added tokens that data uses."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SAMPLE / "tokenizer")
    tokenizer.add_tokens(list(pieces))
    tokenizer.add_tokens(["<odd>"] * (1 - len(tokenizer) % 2))
    shared = {"vocab_size": len(tokenizer), "tie_word_embeddings": tied, "initializer_range": 0.2}
    if family == "qwen":
        config = text_config("qwen35_tiny", num_hidden_layers=2, full_attention_interval=2, **shared)
    else:
        sizes = {"hidden_size": width, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.LlamaConfig(**sizes, **shared)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    if blank:  # as real bases have them: zero in the embedding, and nearly equal in the head
        ids = tokenizer.convert_tokens_to_ids(BLANK)
        head = model.get_output_embeddings().weight.data
        head[ids] = head[ids[0]] + 1e-3 * torch.randn_like(head[ids])
        model.get_input_embeddings().weight.data[ids] = 0
    for name, weight in model.named_parameters():
        if "linear_attn.norm" in name and dtype == "bfloat16":  # Bridge subtracts 1, after which BF16 cannot hold these
            weight.data.uniform_(0.01, 0.05)
        if "_proj" in name:  # numbers that `base_weights=fp8` keeps as they are
            weight.data = (weight.data + 0.02 * weight.data.sign()).to(torch.float8_e4m3fn).float()
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    if family == "qwen":
        _add_mtp(Path(folder, "model.safetensors"), config.hidden_size)
    tokenizer.add_tokens(ADDED * added)
    tokenizer.save_pretrained(folder)
    return {"size": config.vocab_size, "ids": tokenizer.convert_tokens_to_ids(BLANK * blank + ADDED[:2] * added)}


def _add_mtp(file, width):
    weights = {name: each.clone() for name, each in load_file(file).items()}
    last = {name.partition("layers.1.")[2]: each for name, each in weights.items() if "layers.1." in name}
    weights |= {f"mtp.layers.0.{name}": each * 0.9 for name, each in last.items()}
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    weights |= {f"mtp.{name}.weight": torch.randn(width) / 10 for name in norms}
    save_file(weights | {"mtp.fc.weight": torch.randn(width, 2 * width) / 10}, file, {"format": "pt"})


def _loss(model, pack):
    losses = []
    for row in pyarrow.parquet.read_table(next(Path(pack).glob("*.parquet"))).to_pylist():
        for start, end in pairwise([*row["seq_start_id"], len(row["input_ids"])]):
            ids, mask = torch.tensor(row["input_ids"][start:end]), torch.tensor(row["loss_mask"][start : end - 1])
            logits = model(ids[None, :-1]).logits[0]
            losses.append(functional.cross_entropy(logits, ids[1:], reduction="none")[mask.bool()])
    return torch.cat(losses).mean()


def _load(folder):
    if not Path(folder, "adapter_config.json").exists():
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def loss_of(folder, pack):
    """Of a model or an adapter."""
    with torch.no_grad():
        return float(_loss(_load(folder), pack))


def _grow(model, size):
    known = model.config.vocab_size
    model.resize_token_embeddings(size, mean_resizing=False)
    matrices = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    for matrix in matrices:
        matrix.data[known:] = matrix.data[:known].mean(0)
    return matrices


def loss_of_grown(folder, pack, size):
    _grow(model := _load(folder), size)
    with torch.no_grad():
        return float(_loss(model, pack))


def _damp_small_rows(embedding):
    """A row that is smaller than the usual one gets a gradient that is smaller in proportion."""
    usual = embedding.weight.detach().square().mean().sqrt()

    def damp(module, inputs, rows):
        damping = ((rows.detach().square().mean(-1, keepdim=True) + 1e-6).sqrt() / usual).clamp(max=1)
        rows.register_hook(lambda grad: grad * damping)

    embedding.register_forward_hook(damp)


def train_in_torch(folder, pack, ids, steps, rate, eps):
    """Grow the model to its tokenizer, and train the rows of `ids` or, without any, every weight."""
    model = _load(folder)
    matrices = _grow(model, len(transformers.AutoTokenizer.from_pretrained(folder)))
    if ids:
        model.requires_grad_(False)
        is_trained = torch.zeros(model.config.vocab_size, 1).index_fill(0, torch.tensor(ids), 1)
        for matrix in matrices:
            matrix.requires_grad_().register_hook(lambda grad: grad * is_trained)
        _damp_small_rows(model.get_input_embeddings())
    optimizer = torch.optim.Adam(model.parameters(), lr=rate, betas=(0.9, 0.95), eps=eps)
    log = {"loss": [], "grad_norm": []}
    for _ in range(steps):
        with torch.enable_grad():
            (loss := _loss(model, pack)).backward()
        log["loss"].append(loss.item())
        log["grad_norm"].append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9).item())
        optimizer.step()
        optimizer.zero_grad()
    return log


def changed_rows(base, export):
    """Of each matrix, the rows that are neither the base's nor, if they are new, the mean of those."""
    before, after = (load_file(Path(each, "model.safetensors")) for each in (base, export))
    changed = {}
    for name in before.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        start = before[name].mean(0).repeat(len(after[name]), 1)
        start[: len(before[name])] = before[name]
        changed[name] = ((after[name] - start).abs().amax(1) > 1e-6).nonzero()[:, 0].tolist()
    return changed


def answer(folder, prompt):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    said = _load(folder).generate(**inputs, max_new_tokens=30, do_sample=False)
    return tokenizer.decode(said[0, inputs["input_ids"].size(1) :])


def save_indexed(prefix, ids):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin")
    builder.add_document(torch.tensor(ids), [len(ids)])
    builder.finalize(f"{prefix}.idx")


def stored_sizes(checkpoint):
    """The number of elements of each tensor in a checkpoint."""
    entries = torch.distributed.checkpoint.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    return {key: each.size.numel() for key, each in entries.items() if hasattr(each, "size")}


def saved_rows(checkpoint):
    from core_hooks.upstream.stored_rows import read_token_rows

    return read_token_rows(checkpoint)["embedding"].values.tolist()
