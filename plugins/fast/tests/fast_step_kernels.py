"""The loss and the optimizer's step, each beside plain FP32 torch."""

from dataclasses import replace
from types import SimpleNamespace

import torch
from fast_bench import error
from torch.nn import functional

from megaplug_fast.kernels.triton import adam, entropy, exponential_sums, softmax
from megaplug_fast.ops.cross_entropy import supervised_losses
from megaplug_fast.ops.output_head import Head


def softmax_passes(bench, vocabulary):
    logits = bench.weight(5, vocabulary, std=4)
    targets = torch.tensor([0, vocabulary - 1, 7, -3, vocabulary + 2], device=bench.device)
    scales, normalizers = torch.rand(5, device=bench.device), softmax.log_sum_exp(logits)
    hit = torch.arange(vocabulary, device=bench.device) == targets[:, None]
    wanted = logits.float().logsumexp(1), (logits.float().softmax(1) - hit.float()) * scales[:, None]
    softmax.overwrite_with_gradient(logits, normalizers, targets, scales)
    return [error(normalizers, wanted[0]), error(logits, wanted[1])]


def softmax_with_entropy(bench, vocabulary, temperature):
    """The last columns are padding. A chosen column may repeat, and may lie in any block."""
    logits = bench.weight(4, vocabulary, std=4)
    logits[:, -3:] = -30_000
    columns = torch.randint(vocabulary, (4, 5), device=bench.device)
    columns[0] = torch.tensor([0, 7, 7, vocabulary - 4, 0])
    terms, additions = torch.randn(4, 3, device=bench.device), torch.randn(4, 5, device=bench.device)
    terms[:, 0] = logits.amax(1)
    shifted = (logits.float() - terms[:, :1]) / temperature
    sums = [terms[:, 0], shifted.exp().sum(1), (shifted * shifted.exp()).sum(1)]
    grad = (shifted.exp() * (terms[:, 1:2] + terms[:, 2:] * shifted)).scatter_add(1, columns, additions)
    found = entropy.softmax_gradient(logits.clone(), temperature, terms, columns, additions)
    return [*map(error, entropy.softmax_sums(logits, temperature).t(), sums), error(found, grad)]


def exponentials_against_the_target(bench, vocabulary, size, width, padding=0):
    """What follows QuACK's GEMM. The last two tokens are so wrong that their exponentials are huge, and infinite."""
    hidden, weight = bench.weight(5, size, std=1), bench.weight(vocabulary, size, std=size**-0.5)
    hidden[3:] *= 70 / (hidden[3].float() @ weight.float().T).max()
    hidden[4] *= 3
    logits = hidden.float() @ weight.float().T
    targets = torch.tensor([0, vocabulary - 1, logits[2].argmax(), logits[3].median(0)[1], logits[4].argmin()])
    hit = torch.arange(vocabulary, device=bench.device) == (targets := targets.to(bench.device))[:, None]
    exact = (logits - logits[hit][:, None] + 0.1).exp()
    padded, weight = functional.pad(exact, (0, padding), value=7), functional.pad(weight, (0, 0, 0, padding), value=9)
    sums = functional.pad(padded, (0, -len(weight) % width), value=7).unflatten(1, (-1, width)).sum(2)
    stored = padded.to(bench.dtype, copy=True)
    losses, totals = exponential_sums.finish_cross_entropy(
        stored, sums, width, exact[hit], hidden, weight, targets, vocabulary
    )
    assert not stored[:, vocabulary:].any()
    stored = stored[:, :vocabulary]
    wanted = functional.cross_entropy(logits, targets, reduction="none")
    assert 60 < wanted[3] < wanted[4] and exact[4].isinf().any()
    return [error(losses / wanted, wanted / wanted), error(stored / totals[:, None], logits.softmax(1) * ~hit)]


def loss_by_exponentials(bench, vocabulary, size, trained=()):
    """What surrounds that GEMM, with many tokens for each target. With `trained`, only those rows are."""
    labels = torch.arange(sum(bench.lengths), device=bench.device) % 3
    rows, scales = torch.arange(len(labels), device=bench.device), torch.rand(len(labels), device=bench.device)

    def fill_exponentials(space, hidden, weight, targets, vocabulary):
        logits = hidden.float() @ weight.float().T
        space.copy_(logits.softmax(1).scatter(1, targets[:, None], 0) * 7)
        return functional.cross_entropy(logits, targets, reduction="none"), torch.full_like(scales, 7)

    ours, weight = bench.tokens(size).requires_grad_(), bench.weight(vocabulary, size, std=0.3).requires_grad_()
    x, w = (each.detach().float().requires_grad_() for each in (ours, weight))
    head = Head(weight, None, fill_exponentials)
    places = torch.tensor(trained or range(vocabulary), device=bench.device)
    if trained:
        values = weight.requires_grad_(False)[places].requires_grad_()
        head = replace(head, token_rows=SimpleNamespace(weight=values, owned=slice(None), places=places))
    head.parameter.main_grad = torch.ones_like(w[places])
    supervised_losses(ours, labels, head, rows, scales).backward(scales)
    functional.cross_entropy(x @ w.T, labels, reduction="none").backward(scales)
    return [error(ours.grad, x.grad), error(head.parameter.main_grad - 1, w.grad[places])]


def adam_steps(bench, count):
    """Tensors whose sizes and places suit wide loads, and some whose do not; with a narrower copy, and without."""
    mine = [bench.weight(size).float() for size in (count, 48, 4096, 5, 4112)] + [bench.weight(35).float()[3:]]
    theirs = [torch.nn.Parameter(each.clone()) for each in mine]
    group = {"lr": 1e-2, "betas": (0.9, 0.95), "eps": 1e-3, "weight_decay": 0.1}
    plain, copies = torch.optim.AdamW(theirs, **group), [bench.weight(len(each)) for each in mine]
    copies[2] = None
    entries = [
        adam.Entry(each, *(torch.zeros_like(each) for _ in "gms"), copy)
        for each, copy in zip(mine, copies, strict=True)
    ]
    for step in (1, 2, 3):
        scale = torch.rand(1, device=bench.device) / 100
        for entry, weight in zip(entries, theirs, strict=True):
            weight.grad = entry.grad.normal_() * scale
        adam.update(entries, group | {"step": step, "bias_correction": True}, scale)
        plain.step()
    errors = []
    for entry, weight in zip(entries, theirs, strict=True):
        assert entry.model_weight is None or torch.equal(entry.model_weight, entry.weight.to(bench.dtype))
        wanted = (weight.detach(), plain.state[weight]["exp_avg"], plain.state[weight]["exp_avg_sq"])
        errors += map(error, (entry.weight, entry.exp_avg, entry.exp_avg_sq), wanted)
    assert max(errors) < 1e-5, errors
    return errors
