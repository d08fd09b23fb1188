"""Keep a LoRA run exportable as a PEFT adapter, and say before it trains if a setting rules that out."""

from collections.abc import Iterable, Iterator

from core_hooks.api.types import Config
from core_hooks.config.adapter import has_mamba
from core_hooks.contracts.architecture import changed_architecture
from core_hooks.registry.discovery import BRIDGE
from core_hooks.request.request import Request
from core_hooks.runs.checkpoints import checkpoint_in
from core_hooks.runs.migrations import restore_mamba_lora_target, updates_router_bias_under_lora
from core_hooks.runs.provenance import continued_run

_BIAS_RATE = "model.moe_router_bias_update_rate"
_CORE_DEFAULT_BIAS_RATE = 1e-3
_TARGETS = "peft.target_modules"


def apply_adapter_defaults(request: Request, config: Config) -> None:
    """Freeze the routers' expert biases under LoRA. Call it after the overrides, which may add or remove LoRA."""
    if config.peft is None:
        return
    manifest = continued_run(config.checkpoint, request.out)
    restore_mamba_lora_target(manifest, config, request.given)
    if updates_router_bias_under_lora(manifest):
        return
    is_bridge_peft_recipe = request.recipe.plugin.name == BRIDGE and "peft" not in request.given
    is_rate_chosen = _BIAS_RATE in request.given or config.model.moe_router_bias_update_rate != _CORE_DEFAULT_BIAS_RATE
    if config.model.moe_router_enable_expert_bias and not (is_bridge_peft_recipe or is_rate_chosen):
        # The biases belong to the frozen base, and an adapter has no place for them.
        config.model.moe_router_bias_update_rate = 0.0


def adapter_warnings(config: Config, convergence_changes: Iterable[str]) -> Iterator[str]:
    """Yield each reason why the run could be exported only as a merged model."""
    if config.peft is None:
        return
    model = config.model
    merged_only = "so this run can be exported only merged, not as an adapter"
    if model.num_moe_experts and model.moe_router_enable_expert_bias and model.moe_router_bias_update_rate:
        yield (
            f"{_BIAS_RATE}={model.moe_router_bias_update_rate:g} moves the routers' expert biases, {merged_only}. "
            "Set it to 0 to keep both."
        )
    if has_mamba(model) and _adapts_out_proj(config):
        yield f"PEFT refuses LoRA on Mamba's out_proj, {merged_only}. Leave it out of {_TARGETS} to keep both."
    if changed := changed_architecture(convergence_changes):
        yield f"model.{changed[0]} changes the base model's architecture, {merged_only}."
    if checkpoint_in(config.checkpoint.pretrained_checkpoint):
        yield (
            "PEFT cannot load the Megatron checkpoint that this run adapts. To get an adapter, export that "
            "checkpoint's run too, and name the result with `export --adapter --base`."
        )


def _adapts_out_proj(config: Config) -> bool:
    """Without targets, Bridge adapts every linear layer that is not excluded."""
    if targets := getattr(config.peft, "target_modules", None):
        return any(target.endswith("out_proj") for target in targets)
    return "out_proj" not in getattr(config.peft, "exclude_modules", ["out_proj"])
