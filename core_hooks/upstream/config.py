"""Bridge's config: its named values, and its resolving."""

import contextlib
import re
import traceback
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

from core_hooks.api.errors import MegaplugError, suggest
from core_hooks.api.machine import Hardware
from core_hooks.api.secrets import without_secrets
from core_hooks.api.types import Config
from core_hooks.upstream.seams import PACKING_RULES
from core_hooks.upstream.tree import is_section, plain


def is_config(value: Any) -> bool:
    from megatron.bridge.training.config import ConfigContainer

    return isinstance(value, ConfigContainer)


def named_precision(name: str) -> Any:
    from megatron.bridge.training.mixed_precision import MIXED_PRECISION_RECIPES as recipes

    name = name.replace("-", "_")
    if name not in recipes:
        known = [each for each in recipes if "-" not in each]  # Bridge lists each name in both spellings
        raise MegaplugError(f"mixed_precision={name} is unknown.{suggest(name, known)} Known: {', '.join(known)}.")
    precision = recipes[name]()
    precision.finalize()
    return precision


def named_function(name: Any) -> Callable[..., Any] | None:
    from megatron.bridge.utils.activation_map import str_to_callable

    try:
        return str_to_callable(name) if isinstance(name, str) else None
    except ValueError:
        return None


def apply_precision(config: Config) -> None:
    """The first step of resolving, which gives the model, the optimizer and the gradients their types."""
    if precision := config.mixed_precision:
        precision.finalize()
        precision.setup(config.model, config.optimizer, config.ddp)


def resolve(config: Config) -> None:
    from megatron.bridge.training.config import ConfigContainer, runtime_config_update

    stock = getattr(ConfigContainer, PACKING_RULES)

    def allowing_a_pipeline(self: Any, feature: str) -> None:
        # Core's scheduler serves every pipeline stage; Bridge only has not lifted its refusal, which comes
        # after its other rules. The rehearsal tests hold this to one process at PP2 and PP4.
        try:
            stock(self, feature)
        except ValueError as error:
            if not (feature == "Global-batch packing" and "support pipeline parallelism" in str(error)):
                raise

    # Core offloads only through this flag's code. The states' types are fields of their own, and stay as they are.
    if config.optimizer.optimizer_cpu_offload:
        config.optimizer.use_precision_aware_optimizer = True

    # Bridge insists that PEFT names its weights. A config that is only shown need not.
    weights = config.checkpoint.pretrained_checkpoint
    naming = mock.patch.object(config.checkpoint, "pretrained_checkpoint", ".")
    with (
        mock.patch.object(ConfigContainer, PACKING_RULES, allowing_a_pipeline),
        naming if config.peft is not None and weights is None else contextlib.nullcontext(),
    ):
        try:
            runtime_config_update(config)
        except ModuleNotFoundError as error:  # of a logger that is asked for; the message has the remedy
            raise MegaplugError(str(error)) from error


def explain(error: BaseException) -> str:
    """An upstream error's message, or for a bare assertion, its line and the values of the fields in it."""
    if message := " ".join(str(error).split()):
        return message
    line = str(traceback.extract_tb(error.__traceback__)[-1].line)
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    owner, names = frame.f_locals.get("self"), dict.fromkeys(re.findall(r"self\.(\w+)", line))
    values = ", ".join(f"{name}={getattr(owner, name, None)}" for name in names)
    return f"{line} fails with {values}. Change one of those." if values else line


@contextlib.contextmanager
def as_on(hardware: Hardware) -> Iterator[None]:
    """Let validation see `hardware`, and take every checkpoint path to exist."""
    major, minor = hardware.capability or (0, 0)
    card = SimpleNamespace(major=major, minor=minor, name=f"NVIDIA {hardware.name.upper()}")
    with (
        mock.patch("torch.cuda.get_device_properties", lambda *device: card),
        mock.patch("torch.cuda.get_device_capability", lambda *device: (major, minor)),
        mock.patch("megatron.bridge.training.utils.checkpoint_utils.file_exists", lambda path: True),
    ):
        yield


@contextlib.contextmanager
def hiding_secrets() -> Iterator[None]:
    """Bridge writes its config into the log and every checkpoint, and sends it to W&B, MLflow and Comet."""
    from megatron.bridge.training import config

    to_dict, logged = config.ConfigContainer.to_dict, config._get_key_config_values

    def hidden_dict(self: Any, **overrides: Any) -> Any:
        return without_secrets(to_dict(self, **overrides))

    def hidden_values(section: Any) -> Any:
        return without_secrets(
            {key: plain(each) if is_section(each) else each for key, each in logged(section).items()}
        )

    with (
        mock.patch.object(config.ConfigContainer, "to_dict", hidden_dict),
        mock.patch.object(config, "_get_key_config_values", hidden_values),
    ):
        yield


def build_datasets(config: Config, sizes: list[int]) -> tuple[Any, ...]:
    """The training, validation and test datasets, outside any process group."""
    from megatron.bridge.data.utils import get_dataset_provider
    from megatron.bridge.training.setup import _bind_dataset_provider_context
    from megatron.bridge.training.tokenizers.tokenizer import build_tokenizer

    tokenizer = build_tokenizer(config.tokenizer)
    if hasattr(config.dataset, "tokenizer"):
        config.dataset.tokenizer = tokenizer
    provider = get_dataset_provider(config.dataset)
    return _bind_dataset_provider_context(provider, tokenizer=tokenizer, pg_collection=None)(sizes, config.dataset)


def hf_names(bridge: Any, field: str) -> list[str]:
    """What Hugging Face configs call that field of Bridge's model config."""
    return [theirs for theirs, ours in bridge._model_bridge.CONFIG_MAPPING if ours == field]
