"""Walk Bridge's config as a tree of the names that users type."""

import enum
import math
from collections.abc import Iterator, Mapping
from dataclasses import Field, fields, is_dataclass
from typing import Any

from core_hooks.api.errors import MegaplugError, suggest

# The hooks are functions and not settings. The fields of `transformer` appear as the model's own.
_HIDDEN = {"pre_wrap_hooks", "post_wrap_hooks", "transformer"}

# This maps the names that axolotl, ms-swift, LLaMA-Factory, transformers and PEFT use for a setting to its key here.
_OTHER_TRAINERS = {
    name: key
    for key, names in {
        "optimizer.lr": ["learning_rate"],
        "train.train_iters": ["max_steps"],
        "train.num_epochs": ["num_train_epochs", "epochs"],
        "train.global_batch_size": ["batch_size", "per_device_train_batch_size", "gradient_accumulation_steps"],
        "model.seq_length": ["sequence_len", "max_length", "max_seq_length", "cutoff_len"],
        "scheduler.lr_warmup_fraction": ["warmup_ratio"],
        "scheduler.lr_warmup_iters": ["warmup_steps"],
        "scheduler.lr_decay_style": ["lr_scheduler", "lr_scheduler_type"],
        "optimizer.clip_grad": ["max_grad_norm"],
        "checkpoint.save_interval": ["save_steps"],
        "validation.eval_interval": ["eval_steps"],
        "peft.dim": ["lora_r", "lora_rank", "peft.r", "peft.rank"],
        "peft.alpha": ["lora_alpha", "peft.lora_alpha"],
        "peft.dropout": ["lora_dropout"],
    }.items()
    for name in names
}


def is_section(value: Any) -> bool:
    return is_dataclass(value) and not isinstance(value, type)


def declared_fields(section: Any) -> dict[str, tuple[Any, Field[Any]]]:
    """Return a section's fields, each with its owner. A model config has those of its nested `transformer` too."""
    transformer = vars(section).get("transformer")
    owners = [transformer, section] if is_section(transformer) else [section]
    return {
        field.name: (owner, field)
        for owner in owners
        for field in fields(owner)
        if not field.name.startswith("_") and field.name not in _HIDDEN
    }


def read(config: Any, key: str) -> Any:
    """Return the value at a dotted key, or None if there is none."""
    for name in key.split("."):
        config = config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)
    return config


def plain(value: Any) -> Any:
    """Convert `value` to JSON's types, with the same result in every process."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if is_section(value):
        return {name: plain(getattr(owner, name, None)) for name, (owner, _) in declared_fields(value).items()}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    # Core replaces a pipeline layout by an object, which keeps the original as `input_data`.
    if hasattr(value, "input_data"):
        return plain(value.input_data)
    if hasattr(value, "func") and hasattr(value, "keywords"):
        return plain(value.func)
    if hasattr(value, "__qualname__"):
        return getattr(value, "__name__", value.__qualname__)
    text = str(value)
    return type(value).__name__ if " at 0x" in text else text.removeprefix("torch.")


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Merge nested dictionaries into one with dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat


def snapshot(config: Any) -> dict[str, Any]:
    """Return every field's present value, by dotted key."""
    return flatten(plain(config))


def no_such_field(config: Any, key: str, extra: tuple[str, ...] = ()) -> str:
    """Say that `key` is unknown, and suggest fields of its section, or else its name in another section."""
    known = [*plain(config), *snapshot(config), *extra]
    section, _, name = key.rpartition(".")
    elsewhere = [other for other in known if other.rpartition(".")[2] == name]
    siblings = [other.rpartition(".")[2] for other in known if other.rpartition(".")[0] == section]
    if key in _OTHER_TRAINERS:
        hint = f" Did you mean {_OTHER_TRAINERS[key]}?"
    elif elsewhere:
        hint = f" Did you mean {' or '.join(dict.fromkeys(elsewhere[:3]))}?"
    else:
        hint = suggest(name, siblings)
        if section:
            hint = hint.replace("mean ", f"mean {section}.").replace(" or ", f" or {section}.")
    return f"{key} is not a field.{hint or suggest(key, known) or ' `megaplug show` lists them all.'}"


def stray_attributes(section: Any, prefix: str = "") -> Iterator[str]:
    """Yield the attributes that were assigned but are no field. A dataclass takes any name, which Bridge ignores."""
    names = {field.name for field in fields(section)}
    for name, value in vars(section).items():
        if name.startswith("_"):
            continue
        if name not in names and not hasattr(type(section), name):
            yield prefix + name
        elif is_section(value):
            yield from stray_attributes(value, prefix if name == "transformer" else f"{prefix}{name}.")


def refuse_strays(config: Any, culprit: str, allowed: frozenset[str] = frozenset()) -> None:
    if strays := [key for key in stray_attributes(config) if key not in allowed]:
        raise MegaplugError("\n".join(f"{culprit} sets {key}, but {no_such_field(config, key)}" for key in strays))
