"""The measurements behind test_packing.py. Runs where Bridge is imported."""

import contextlib
import json
import tempfile
from unittest import mock

import torch
import transformers
from qwen_models import VOCABULARY, core_model, gradients, packed_inputs, transformers_model
from torch.nn.functional import cross_entropy

from megaplug_qwen35.gdn import reference
from megaplug_qwen35.recipes.workloads import SAMPLE

LENGTHS = [1, 3, 0, 63, 64, 0, 0, 65, 0]


def draw(lengths, seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(VOCABULARY, (length,), generator=generator) for length in lengths]


def distance(ours, theirs):
    return float((ours - theirs).abs().max())


def worst(ours, theirs):
    """The largest error of any parameter's gradient, relative to that gradient's size."""
    assert ours.keys() == theirs.keys()
    return max(distance(ours[name], theirs[name]) / float(theirs[name].abs().max()) for name in ours)


def without_boundaries(model, part):
    stack = contextlib.ExitStack()
    if part == "convolution":
        convolve = reference.convolve
        stack.enter_context(mock.patch.object(reference, "convolve", lambda x, w, offsets: convolve(x, w, None)))
    if part == "recurrence":
        for layer in model.modules():
            if rule := getattr(layer, "gated_delta_rule", None):
                whole = lambda rule=rule, **inputs: rule(**inputs | {"cu_seqlens": None})  # noqa: E731
                whole.ran = rule.ran
                stack.enter_context(mock.patch.object(layer, "gated_delta_rule", whole))
    if part == "attention":
        stack.enter_context(mock.patch("megaplug_cpu.engine.attention.segments", lambda cu, _: [(0, int(cu[-1]))]))
    return stack


def as_core_gradients(size, theirs, grads):
    """Rename and regroup transformers' gradients by loading them as weights."""
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        for name, weight in theirs.named_parameters():
            weight.copy_(grads[name])
        theirs.save_pretrained(folder)
        loaded = {name: weight.detach() for name, weight in core_model(size, folder).named_parameters()}
    for name in loaded:  # Core stores this one norm less one, which would round a small gradient away
        if name.endswith("out_norm.weight"):
            loaded[name] = grads[f"model.layers.{int(name.split('.')[2]) // 2}.linear_attn.norm.weight"]
    return loaded


def compare(size):
    """Errors of one packed row against separate samples and transformers; then with each boundary lost."""
    theirs = transformers_model(size)
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        ours = core_model(size, folder)
    samples, labels = draw(LENGTHS, 1), torch.cat(draw(LENGTHS, 2))
    present = [sample[None] for sample in samples if len(sample)]

    def measure(model, logits):
        return logits.detach(), gradients(model, cross_entropy(logits, labels))

    alone = [ours(sample, torch.arange(sample.size(1))[None], None)[0] for sample in present]
    expected = {"per sample": measure(ours, torch.cat(alone))}
    logits, grads = measure(theirs, torch.cat([theirs(sample, use_cache=False).logits[0] for sample in present]))
    expected["transformers"] = logits, as_core_gradients(size, theirs, grads)

    changed = [*samples[:3], *draw([63], 3), *samples[4:]]
    others = torch.cat([torch.full((length,), index != 3) for index, length in enumerate(LENGTHS)])
    report = {}
    for part in ("intact", "convolution", "recurrence", "attention"):
        with without_boundaries(ours, part):
            logits, grads = measure(ours, ours(**packed_inputs(samples))[0])
            moved = ours(**packed_inputs(changed))[0].detach()
        report[part] = {
            "others moved": distance(moved[others], logits[others]),
            "itself moved": distance(moved[~others], logits[~others]),
            **{f"logits, {name}": distance(logits, each[0]) for name, each in expected.items()},
            **{f"gradients, {name}": worst(grads, each[1]) for name, each in expected.items()},
        }
    return report


def teaching(size):
    """How far the gradients move, with MTP on, when something that is not learned changes."""
    model = core_model(size, calculate_per_token_loss=True, mtp_num_layers=1, moe_aux_loss_coeff=0.01)
    # A sample with no target; one learned from its first position; one with a prompt; padding.
    lengths = [6, 7, 9, 10]
    mask = torch.tensor([[0] * 6 + [1] * 7 + [0] * 4 + [1] * 5 + [0] * 10])
    padding = torch.arange(32)[None] >= 22
    tokens, labels = draw(lengths, 1), torch.cat(draw(lengths, 2))[None]
    new_tokens, new_labels = draw(lengths, 3), torch.cat(draw(lengths, 4))[None]

    def learn(tokens, labels):
        for module in model.modules():  # the routing loss remembers earlier micro-batches
            if hasattr(module, "reset_global_aux_loss_tracker"):
                module.reset_global_aux_loss_tracker()
        losses = model(**packed_inputs(tokens), labels=labels.clone(), loss_mask=mask, padding_mask=padding)
        return gradients(model, (losses * mask).sum())

    base = learn(tokens, labels)
    cases = {
        "masked labels": learn(tokens, torch.where(mask == 1, labels, new_labels)),
        "padding": learn([*tokens[:3], new_tokens[3]], labels),
        "sample with no target": learn([new_tokens[0], *tokens[1:]], labels),
        "learned labels": learn(tokens, torch.where(mask == 0, labels, new_labels)),
    }
    parts = {"mtp": lambda name: name.startswith("mtp."), "all": lambda name: True}
    return {
        case: {part: max(distance(g[name], base[name]) for name in base if test(name)) for part, test in parts.items()}
        for case, g in cases.items()
    }


def loss_by_transformers(size, conversations):
    """The mean loss on the assistant's tokens of the first `conversations` built-in sums."""
    model, tokenizer = transformers_model(size), transformers.AutoTokenizer.from_pretrained(SAMPLE / "tokenizer")
    losses = []
    for line in (SAMPLE / "sums.jsonl").read_text().splitlines()[:conversations]:
        question, answer = (message["content"] for message in json.loads(line)["messages"])
        prompt = tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n")
        ids = torch.tensor(prompt + tokenizer.encode(f"{answer}<|im_end|>"))
        logits = model(ids[None], use_cache=False).logits[0]
        losses += cross_entropy(logits[len(prompt) - 1 : -1], ids[len(prompt) :], reduction="none").tolist()
    return {"loss": sum(losses) / len(losses), "supervised_tokens": len(losses)}
