"""A plugin with objectives that are averaged over samples, or ask for the starting weights' log-probabilities."""

from core_hooks import Objective, hookimpl


def anchored(batch, log_probs):
    drift = log_probs - batch["reference_log_probs"]
    return (drift.square() - log_probs).sum(), {"drift": drift.abs().sum()}


def saving_every_batch(config):
    from core_hooks.training import scoring

    config.model.hidden_dropout = 0.0
    scoring.SECONDS_BETWEEN_SAVES = 0


def plain(batch, log_probs):
    answers = batch["sample_ids"][batch["loss_mask"] > 0]
    return -log_probs.sum(), {"samples": len(answers.unique()), "length": len(answers)}


def nothing(batch, log_probs):
    return 0 * log_probs.sum(), {}


@hookimpl
def megaplug_objectives():
    yield Objective(name="anchored", build=lambda: anchored, reference=True, configure=saving_every_batch)
    yield Objective(name="plain_by_sample", build=lambda: plain, per="sample")
    for per in ("token", "sample"):
        yield Objective(name=f"nothing_by_{per}", build=lambda: nothing, per=per)
