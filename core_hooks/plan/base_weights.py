"""Choose the format of LoRA's frozen weights. There is no `auto`, because the format changes convergence."""

from core_hooks.api.errors import MegaplugError
from core_hooks.api.machine import Machine
from core_hooks.api.records import Speedup, WeightFormat
from core_hooks.api.types import Config
from core_hooks.config.components import Backends, Choice
from core_hooks.request.request import Request
from core_hooks.runs.checkpoints import checkpoint_in
from core_hooks.upstream.tree import read

BASE_WEIGHTS_SLOT = "base_weights"
_USE_NO_FORMAT = f"{BASE_WEIGHTS_SLOT}=none keeps the weights as they are."

# Each of these would read the parameter of a frozen weight, or leave its quantized form off the GPU.
_UNSUPPORTED_SETTINGS = (
    "model.use_cpu_initialization",
    "model.init_model_with_meta_device",
    "model.fp8_param",
    "model.fp4_param",
    "rng.data_parallel_random_init",
    "logger.log_params_norm",
    "train.check_weight_hash_across_dp_replicas_interval",
)


def requested_format(request: Request) -> Choice[WeightFormat] | None:
    """Return the format that the user or the recipe names, whether or not it can run."""
    named_by_user = request.selected(BASE_WEIGHTS_SLOT)
    name = str(named_by_user or request.recipe.record.components.get(BASE_WEIGHTS_SLOT, "none"))
    if name == "none":
        return None
    try:
        entry = request.catalog.find(WeightFormat, name, "weight format")
    except MegaplugError as error:
        raise MegaplugError(f"{error} {_USE_NO_FORMAT}") from None
    return Choice(entry, "named by the user" if named_by_user else "named by the recipe")


def choose_base_weights(
    request: Request, config: Config, machine: Machine, speedups: Backends, *, has_generator: bool
) -> Backends:
    """Return the requested format under its slot, or nothing if none is requested. Raise if it cannot run."""
    choice = requested_format(request)
    if choice is None:
        return {}
    record = choice.record
    if has_generator:
        raise MegaplugError(f"A generator cannot read the weights that base_weights={record.name} stores. Drop that.")
    reason = (
        _why_config_is_unsupported(config)
        or record.unavailable(machine, config)
        or _missing_speedup(request, record, config, machine, speedups)
    )
    if reason:
        raise MegaplugError(
            f"{BASE_WEIGHTS_SLOT}={record.name}, {choice.reason}, cannot run: {reason}. {_USE_NO_FORMAT}"
        )
    return {BASE_WEIGHTS_SLOT: choice}


def weight_format(backends: Backends) -> WeightFormat | None:
    """Return the format among a run's chosen backends, if it has one."""
    for choice in backends.values():
        if isinstance(choice.record, WeightFormat):
            return choice.record
    return None


def _why_config_is_unsupported(config: Config) -> str | None:
    if config.peft is None:
        return "it is for frozen weights; add peft=lora, or --lora in `train` and `plan`"
    megatron_checkpoint = checkpoint_in(config.checkpoint.pretrained_checkpoint)
    if megatron_checkpoint and megatron_checkpoint.is_dir():
        return "it reads only a Hugging Face model a matrix at a time; export that checkpoint, and give it as hf_model"
    for key in _UNSUPPORTED_SETTINGS:
        if read(config, key):
            return f"it does not support {key}"
    return None


def _missing_speedup(
    request: Request, record: WeightFormat, config: Config, machine: Machine, speedups: Backends
) -> str | None:
    """Describe the first speedup that the format needs and the run lacks."""
    running = {choice.record.name for choice in speedups.values()}
    missing = [name for name in record.needs(config) if name not in running]
    if not missing:
        return None
    name = missing[0]
    reason = request.catalog.find(Speedup, name, "speedup").record.unavailable(machine, config)
    if reason:
        return f"it needs the speedup {name}, and {reason}"
    return f"it needs the speedup {name}; set speedups=auto"
