"""Choose the format of LoRA's frozen weights. There is no `auto`, since it changes what is learned."""

from typing import Any

from core_hooks.api.errors import MegaplugError
from core_hooks.api.machine import Machine
from core_hooks.api.records import Speedup, WeightFormat
from core_hooks.api.types import Config
from core_hooks.config.components import Backends, Choice
from core_hooks.request.request import Request
from core_hooks.runs.checkpoints import checkpoint_in
from core_hooks.upstream.tree import read

SLOT = "base_weights"

# Each would read a frozen weight's parameter, or leave its stored form off the GPU.
_REFUSED = """
    model.use_cpu_initialization model.init_model_with_meta_device model.fp8_param model.fp4_param
    rng.data_parallel_random_init logger.log_params_norm train.check_weight_hash_across_dp_replicas_interval
"""


def named_format(request: Request) -> Choice[WeightFormat] | None:
    named = request.selected(SLOT)
    if (name := str(named or request.recipe.record.components.get(SLOT, "none"))) == "none":
        return None
    try:
        entry = request.catalog.find(WeightFormat, name, "weight format")
    except MegaplugError as error:
        raise MegaplugError(f"{error} {SLOT}=none keeps the weights as they are.") from None
    return Choice(entry, f"named by the {'user' if named else 'recipe'}")


def choose_base_weights(request: Request, config: Config, machine: Machine, speedups: Backends) -> dict[str, Any]:
    """By slot, and empty where the weights stay as they are."""
    if (choice := named_format(request)) is None:
        return {}
    record = choice.record
    reason = _why_not(config) or record.unavailable(machine, config)
    if reason := reason or _lacking(request, record, config, machine, speedups):
        raise MegaplugError(f"{SLOT}={record.name}, {choice.reason}, cannot run: {reason}. Or set {SLOT}=none.")
    return {SLOT: choice}


def weight_format(backends: Backends) -> WeightFormat | None:
    return next((each.record for each in backends.values() if isinstance(each.record, WeightFormat)), None)


def _why_not(config: Config) -> str | None:
    if config.peft is None:
        return "it is for frozen weights; add peft=lora"
    if (folder := checkpoint_in(config.checkpoint.pretrained_checkpoint)) and folder.is_dir():
        return "it reads only a Hugging Face model a matrix at a time; export that checkpoint, and give it as hf_model"
    return next((f"it does not support {key}" for key in _REFUSED.split() if read(config, key)), None)


def _lacking(
    request: Request, record: WeightFormat, config: Config, machine: Machine, speedups: Backends
) -> str | None:
    running = {choice.record.name for choice in speedups.values()}
    if name := next((name for name in record.needs(config) if name not in running), None):
        reason = request.catalog.find(Speedup, name, "speedup").record.unavailable(machine, config)
        return f"it needs the speedup {name}" + (f", and {reason}" if reason else "; set speedups=auto")
    return None
