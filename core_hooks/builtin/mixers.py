"""Core's Gated DeltaNet and Mamba layers, as their GPU kernels store them.

Context parallelism needs no term: both trade it for heads, and hold as much either way.
"""

from collections.abc import Iterator
from dataclasses import replace

from core_hooks.api.footprint import FP32, Footprint, recomputed_modules
from core_hooks.api.layout import Parallel, Rule, nearest_multiples
from core_hooks.api.mixer import Mixer
from core_hooks.api.types import ModelConfig

_GDN_CHUNK, _MAMBA_CHUNK = 64, 128
_MAMBA_CONV_KERNEL = 4  # fixed in Core


def _multiple(name: str, count: int, unit: str, step: int) -> Rule:
    cause = f"model.{name} ({count}) does not divide by model.{unit} ({step})"
    return Rule(lambda parallel: count % step == 0, cause, (), f"set it to {nearest_multiples(count, step)}")


def _gdn_sizes(model: ModelConfig) -> tuple[int, int]:
    """The widths of the values and of the convolution."""
    value = model.linear_num_value_heads * model.linear_value_head_dim
    return value, 2 * model.linear_num_key_heads * model.linear_key_head_dim + value


def _gdn_widths(model: ModelConfig) -> tuple[int, int]:
    value, convolution = _gdn_sizes(model)
    return convolution + value + 2 * model.linear_num_value_heads, value


def _gdn_parameters(model: ModelConfig) -> tuple[int, int]:
    norm = model.linear_value_head_dim * (2 if model.normalization == "LayerNorm" else 1)
    return _gdn_sizes(model)[1] * model.linear_conv_kernel_dim + 2 * model.linear_num_value_heads, norm


def _gdn_rules(model: ModelConfig, now: Parallel) -> Iterator[Rule]:
    keys, values = model.linear_num_key_heads, model.linear_num_value_heads
    yield Rule.divides("model.linear_num_key_heads", keys, now, "tp", "cp")
    yield Rule.divides("model.linear_num_value_heads", values, now, "tp", "cp")
    yield _multiple("linear_num_value_heads", values, "linear_num_key_heads", keys)


def _gdn_memory(model: ModelConfig, parallel: Parallel, given: Footprint) -> Footprint:
    (value, convolution), heads = _gdn_sizes(model), model.linear_num_value_heads
    split = model.params_dtype.itemsize / parallel.tp
    before_norm = convolution - value  # Q and K as the convolution leaves them
    copies = 0 if model.gdn_pre_gated_delta_rule_fusion else convolution + value
    rule = 2 * heads * model.linear_key_head_dim + 2 * value + heads * _GDN_CHUNK  # Q, K, V, output and triangle
    kept = {
        "convolution": (before_norm + copies) * split,
        "rule": rule * split + 2 * heads * FP32 / parallel.tp,  # with decay and write strength
        "output_norm": 0 if model.gdn_gated_output_norm_fusion else value * split,
    }
    states = value * model.linear_key_head_dim / _GDN_CHUNK * split  # as in FLA, one for each chunk
    working = {"states": states, "state_gradients": states + 3 * value * split}
    named, recomputed = recomputed_modules(model), set()
    if "gdn" in named:
        recomputed = {"first_input", "projection", "second_input", *kept}
    elif "gdn_norm_out" in named:
        recomputed = {"output_norm", "second_input"}
    return replace(
        given, kept={**given.kept, **kept}, working={**given.working, **working}, recomputed=frozenset(recomputed)
    )


def _mamba_sizes(model: ModelConfig) -> tuple[int, int, int]:
    """The heads, their whole width, and the convolution's."""
    heads = model.mamba_num_heads or 2 * model.hidden_size // model.mamba_head_dim
    width = heads * model.mamba_head_dim
    return heads, width, width + 2 * model.mamba_num_groups * model.mamba_state_dim


def _mamba_widths(model: ModelConfig) -> tuple[int, int]:
    heads, width, convolution = _mamba_sizes(model)
    return convolution + width + heads, width


def _mamba_parameters(model: ModelConfig) -> tuple[int, int]:
    heads, width, convolution = _mamba_sizes(model)
    return convolution * (_MAMBA_CONV_KERNEL + 1) + 3 * heads + width, 0


def _mamba_rules(model: ModelConfig, now: Parallel) -> Iterator[Rule]:
    heads, groups = _mamba_sizes(model)[0], model.mamba_num_groups
    yield Rule.divides("model.mamba_num_heads", heads, now, "tp", "cp")
    yield Rule.divides("model.mamba_num_groups", groups, now, "tp")

    def shared_or_split(p: Parallel) -> bool:
        local = groups // p.tp
        return bool(groups % p.tp) or local % p.cp == 0 or p.cp % local == 0

    cause = f"model.mamba_num_groups ({groups}) over TP {now.tp} is neither a multiple nor a divisor of CP {now.cp}"
    yield Rule(shared_or_split, cause, ["cp", "tp"])
    yield _multiple("mamba_num_heads", heads, "mamba_num_groups", groups)


def _mamba_memory(model: ModelConfig, parallel: Parallel, given: Footprint) -> Footprint:
    """The fused scan keeps its ungated output, and the norm the gated one.

    The backward pass redoes the convolution, and holds FP32 states at each chunk with their gradients.
    """
    (_, width, convolution), element = _mamba_sizes(model), model.params_dtype.itemsize
    states = width * model.mamba_state_dim / getattr(model, "mamba_chunk_size", _MAMBA_CHUNK)
    return replace(
        given,
        kept={**given.kept, "scan": 2 * width * element / parallel.tp},
        working={**given.working, "states": (2 * convolution * element + 2 * states * FP32) / parallel.tp},
    )


CORE_MIXERS = (
    Mixer(
        symbol="G",
        part="gdn",
        sizes=("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
        widths=_gdn_widths,
        parameters=_gdn_parameters,
        rules=_gdn_rules,
        memory=_gdn_memory,
    ),
    Mixer(
        symbol="M",
        part="mamba",
        module="mixer",
        sizes=("mamba_num_heads", "mamba_num_groups", "mamba_head_dim", "mamba_state_dim"),
        widths=_mamba_widths,
        parameters=_mamba_parameters,
        rules=_mamba_rules,
        memory=_mamba_memory,
    ),
)
