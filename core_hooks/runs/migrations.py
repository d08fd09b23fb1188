"""Read the run folders, checkpoints and exports that earlier releases stored. Each case names those releases.

A run that has saved a step keeps the defaults of the release that it began with, so that a resume goes on learning
the same thing. The `predates_*` functions tell a caller when to keep such a default.

A few more cases need no code here, because the ordinary reader covers them:

- Releases before 0.3 stored secrets in the manifest. `RunFolder.read_manifest` hides them in any manifest.
- Releases before 0.6 wrote neither base.json nor an export's megaplug.json. The readers of both return None.
- Releases before 0.6 stored no `best_step` in the state of `early_stop`, which reads it as None.
- Releases before 0.6 exported the FP8 scales of a base beside plain weights. `weights.quantization` refuses any
  folder like that.
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from packaging.version import Version

from core_hooks.api.errors import MegaplugError
from core_hooks.api.types import Config
from core_hooks.builtin.plugin import DEFAULT_OBJECTIVE
from core_hooks.runs.checkpoints import CHECKSUMS
from core_hooks.runs.folder import RunFolder
from core_hooks.runs.metrics import last_recorded_step
from core_hooks.version import __version__
from core_hooks.weights.folder import WeightFolder, read_config

type Manifest = Mapping[str, Any]

UNKNOWN_RELEASE = "0"
"""This is the first release of a run that plain Bridge began, or some release before 0.6. It precedes all others."""


def first_release(manifest: Manifest | None) -> str:
    """Return the release that the run began with. A new run has no manifest yet, and begins with this release.

    Releases before 0.6 stored only `megaplug`, which is the release of the run's latest start.
    """
    if not manifest:
        return __version__
    return manifest.get("first_release") or manifest["megaplug"]


def first_trainer(manifest: Manifest) -> str:
    """Name what the run began with, for a message."""
    release = first_release(manifest)
    return "plain Bridge or a megaplug before 0.6" if release == UNKNOWN_RELEASE else f"megaplug {release}"


def began_before(manifest: Manifest | None, release: str) -> bool:
    """Return whether the run began before `release`. A new run has no manifest yet, so it did not."""
    if not manifest:
        return False
    return Version(first_release(manifest)) < Version(release)


# These cases are of releases before 0.3.


def add_missing_objective(manifest: dict[str, Any]) -> None:
    """Fill in the objective and the `settings`, which releases before 0.3 did not have."""
    manifest["components"].setdefault("objective", {"name": DEFAULT_OBJECTIVE})
    manifest.setdefault("settings", {})


def has_checksums(checkpoint: Path) -> bool:
    """Releases before 0.3 saved checkpoints without checksums, as plain Bridge does. `crcs` verifies those."""
    return (checkpoint / CHECKSUMS).exists()


def has_ever_saved(manifest: Manifest, folder: RunFolder) -> bool:
    """Return whether the run saved a checkpoint at any time. Releases before 0.3 did not record `saved`."""
    if manifest.get("saved") is not None:
        return bool(manifest["saved"])
    checkpoint = manifest["config"]["checkpoint"]
    if not checkpoint["save"] or "://" in checkpoint["save"] or manifest.get("began_with"):
        return False
    if manifest.get("resumes"):
        return True
    # A run that saves synchronously gets past its save interval only by saving.
    interval = None if checkpoint["async_save"] else checkpoint["save_interval"]
    return bool(interval and last_recorded_step(folder.metrics_file) > interval)


# This case is of releases before 0.4.


def fields_of_absent_layers(saved: Mapping[str, Any], current: Mapping[str, Any]) -> set[str]:
    """Return the fields that may differ between two flattened configs, because the model has no layer that uses them.

    Releases before 0.4 left a recipe's MoE routing and LoRA targets in the config of a model without such layers.
    """
    unused = set()
    if not current.get("model.num_moe_experts"):
        unused |= {key for key in current if key.startswith(("model.moe_router_", "model.moe_aux_loss_"))}
    is_hybrid = current.get("model.hybrid_layer_pattern") or current.get("model.experimental_attention_variant")
    if not is_hybrid:
        saved_targets = set(saved.get("peft.target_modules") or ())
        targets = set(current.get("peft.target_modules") or ())
        if targets and targets < saved_targets and saved_targets - targets == {"in_proj", "out_proj"}:
            unused.add("peft.target_modules")
    return unused


# These cases are of releases before 0.6.


def unmarked_checkpoint_run(checkpoint: Path) -> tuple[str, RunFolder | None]:
    """Return the first release of a checkpoint that has no provenance.json, and its run folder if that is known.

    Releases before 0.6 wrote no such file, and neither does plain Bridge. Both trained the uncorrected model. Only as
    RUN/checkpoints/iter_N does the checkpoint lead to its run. It may also lie below another tool's manifest.json.
    """
    run = RunFolder(checkpoint.absolute().parent.parent)
    try:
        manifest = run.read_manifest()
    except MegaplugError:
        manifest = None
    if manifest and began_before(manifest, "0.6.0"):
        return first_release(manifest), run
    return UNKNOWN_RELEASE, None


def predates_model_corrections(manifest: Manifest | None) -> bool:
    """Releases before 0.6 trained Bridge's model as it is, even where transformers computes another function."""
    return began_before(manifest, "0.6.0")


def predates_tied_head_fix(manifest: Manifest | None) -> bool:
    """Releases before 0.6 added an adapter on a tied head twice under pipeline parallelism."""
    return began_before(manifest, "0.6.0")


def predates_masked_padding(manifest: Manifest | None) -> bool:
    """Releases before 0.6 trained the padding of a tokenizer's vocabulary as tokens that never occur."""
    return began_before(manifest, "0.6.0")


def predates_best_step_export(manifest: Manifest | None) -> bool:
    """In releases before 0.6, `megaplug train` exported the last step, and not the best one."""
    return began_before(manifest, "0.6.0")


def predates_epoch_ceiling(config: Config, saved: Mapping[str, Any]) -> bool:
    """Return whether the run began with the recipe's full length. `saved` is its flattened config.

    Releases before 0.6 did not cut a fine-tuning recipe's length to one epoch.
    """
    field = "train_samples" if config.train.train_samples else "train_iters"
    return saved.get(f"train.{field}") == getattr(config.train, field)


def warms_up_from_zero(saved: Mapping[str, Any]) -> bool:
    """Releases before 0.6 began the warm-up at a learning rate of 0. `saved` is the run's flattened config."""
    return saved.get("scheduler.lr_warmup_init") == 0


def restore_mamba_lora_target(manifest: Manifest | None, config: Config, given: Collection[str]) -> None:
    """Put Mamba's `out_proj` back among the LoRA targets, where releases before 0.6 had it by default.

    `given` holds the keys that the user overrode.
    """
    if not manifest or not began_before(manifest, "0.6.0") or "peft.target_modules" in given:
        return
    saved_targets = (manifest["config"]["peft"] or {}).get("target_modules")
    if saved_targets == [*getattr(config.peft, "target_modules", ()), "out_proj"]:
        config.peft.target_modules = saved_targets


def updates_router_bias_under_lora(manifest: Manifest | None) -> bool:
    """Releases before 0.6 updated the routers' expert biases in a LoRA run too."""
    if not manifest or not began_before(manifest, "0.6.0"):
        return False
    return bool(manifest["config"]["model"].get("moe_router_bias_update_rate"))


def adapted_raw_fp8_codes(manifest: Manifest | None, base: str | Path) -> bool:
    """Return whether the run's adapter was trained on `base`'s FP8 codes, and not on the weights that they stand for.

    Releases before 0.6 left dequantising to Bridge, which knows only scales that are named `*_scale_inv`.
    """
    if not (manifest and manifest["config"]["peft"] and began_before(manifest, "0.6.0")):
        return False
    weights = WeightFolder(base).quantization.weights.values()
    return any(weight.kind == "fp8" and not weight.scales.endswith("_scale_inv") for weight in weights)


def raw_fp8_codes_error(manifest: Manifest) -> MegaplugError:
    return MegaplugError(
        f"The adapter was trained with {first_trainer(manifest)}, which read its base's FP8 codes without "
        "their scales. So it does not fit the real weights. Train again from the base, with a new --out."
    )


def adapts_head(manifest: Manifest) -> bool:
    return any("output_layer" in target for target in _lora_targets(manifest))


def find_old_export_damage(folder: Path, tensor_names: Collection[str]) -> str | None:
    """Return why RUN/model cannot be trusted. It has no megaplug.json, so a release before 0.6 wrote it."""
    config = read_config(folder)
    text_config = config.get("text_config") or config
    rope = text_config.get("rope_parameters") or text_config.get("rope_scaling") or {}
    rotary_share = rope.get("partial_rotary_factor") or text_config.get("partial_rotary_factor") or 1
    manifest = RunFolder(folder.parent).read_manifest() or {"config": {"peft": None}}
    has_post_norms = any(
        ".post_feedforward_layernorm." in name or ".post_mlp_layernorm." in name for name in tensor_names
    )

    if any(name.endswith(".experts.down_proj") for name in tensor_names):
        return "releases before 0.6 could write zeros in the place of stacked experts"
    if any(section.get("quantization_config") for section in (config, text_config)):
        return "releases before 0.6 kept a quantised base's scales beside plain weights"
    if adapts_head(manifest) and manifest["config"]["model"]["share_embeddings_and_output_weights"]:
        return "releases before 0.6 lost an adapter on a tied head in the merge"
    if has_post_norms and any(target.endswith(("linear_proj", "linear_fc2")) for target in _lora_targets(manifest)):
        return "releases before 0.6 trained adapters after the post-norms, and merged them before those"
    if rope.get("rope_type", rope.get("type")) == "yarn" and rotary_share < 1:
        return "releases before 0.6 trained with YaRN on whole attention heads, while this model rotates only a part"
    return None


def _lora_targets(manifest: Manifest) -> list[str]:
    return (manifest["config"]["peft"] or {}).get("target_modules") or []
