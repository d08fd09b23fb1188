"""Name the setting that made Bridge overwrite an override."""

from core_hooks.api.types import Config
from core_hooks.upstream.tree import snapshot

_COPYING_SECTIONS = ("mixed_precision", "comm_overlap")
"""Bridge copies their fields, by name, into the other sections."""

_BATCH = "train.global_batch_size"
DERIVED_FROM = {
    "model.sequence_parallel": ["model.tensor_model_parallel_size"],
    "model.pipeline_dtype": ["model.params_dtype"],
    "scheduler.lr_warmup_steps": ["scheduler.lr_warmup_iters", "scheduler.lr_warmup_fraction", _BATCH],
    "scheduler.lr_decay_steps": ["scheduler.lr_decay_iters", _BATCH],
    "scheduler.wd_incr_steps": ["train.train_iters", _BATCH],
    "scheduler.wsd_decay_steps": ["scheduler.lr_wsd_decay_iters", _BATCH],
}
"""Bridge's rules that go between fields of different names. Any other overwriting is still refused, as Bridge's."""


def overwritten_by(config: Config, key: str) -> str:
    """For a resolved config."""
    values, (own, _, name) = snapshot(config), key.partition(".")
    twins = [other for other in values if other != key and other.partition(".")[2] == name]
    if own not in _COPYING_SECTIONS:
        for section in _COPYING_SECTIONS:
            if f"{section}.{name}" in twins:
                return f"{section}.{name}"
    twins = [other for other in twins if values[other] == values.get(key)]
    sources = [f"{other}={values[other]}" for other in DERIVED_FROM.get(key, twins) if values.get(other) is not None]
    return f"Bridge, from {' and '.join(sources)}," if sources else "Bridge"
