"""An objective that uses all that a head can give, and the same loss computed from whole logits."""

import torch

from core_hooks import HeadOptions, Objective, Speedup, Stages, hookimpl

TEMPERATURE = 0.6


def given_tokens(labels):
    return torch.stack([labels, (labels * 7 + 1) % 250, -labels % 2 - 1], dim=-1)


class Chunked:
    def head_options(self):
        return HeadOptions(temperature=TEMPERATURE, entropy=True, tokens="given")

    def __call__(self, batch, log_probs):
        losses = 0.3 * batch["entropy"] - log_probs + 0.1 * batch["token_log_probs"].sum(-1).square()
        return losses.sum(), {}


class WholeHead:
    """It returns each token's whole loss, which Bridge's own loss function then adds up."""

    mtp_losses = None

    def __init__(self, batch):
        pass

    def losses(self, hidden_states, output_layer, weight, labels):
        log_probs = (output_layer(hidden_states, weight=weight)[0].transpose(0, 1) / TEMPERATURE).log_softmax(-1)
        ids = given_tokens(labels)
        given = log_probs.gather(-1, ids.clamp(min=0)) * (ids >= 0)
        return -0.3 * (log_probs.exp() * log_probs).sum(-1) - given[..., 0] + 0.1 * given.sum(-1).square()


class OverwritingKernels:
    def __init__(self, batch):
        from core_hooks.step import plain_softmax

        self.softmax_sums = plain_softmax.softmax_sums
        self.softmax_gradient = lambda logits, *others: logits.data.copy_(
            plain_softmax.softmax_gradient(logits, *others)
        )


def add_column(step):
    from core_hooks.step import head

    head.CHUNK_ELEMENTS = 384 * 16

    def with_column(state, rows, *others):
        return step(state, (row | {"given": given_tokens(row["labels"])} for row in rows), *others)

    return with_column


@hookimpl
def megaplug_objectives():
    yield Objective(name="chunked", build=Chunked)


@hookimpl
def megaplug_speedups():
    yield Speedup(name="whole_head", stages=Stages(head=WholeHead))
    yield Speedup(name="overwriting", stages=Stages(softmax=OverwritingKernels))
    yield Speedup(name="add_column", wrap_step=add_column)
