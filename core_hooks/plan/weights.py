"""Find the Hugging Face model that a run starts from, at the right revision, and check it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from core_hooks.api.errors import MegaplugError
from core_hooks.api.records import ModelProvider
from core_hooks.api.types import Config
from core_hooks.config.components import Components
from core_hooks.plan.base_weights import weight_format
from core_hooks.plan.findings import Findings
from core_hooks.request import hub
from core_hooks.request.request import Request
from core_hooks.request.scalars import as_text
from core_hooks.runs.folder import RunFolder
from core_hooks.runs.resume import checkpoint_problems
from core_hooks.weights.folder import WeightFolder
from core_hooks.weights.headers import has_all_files
from core_hooks.weights.quantization import declared_quantization

_REVISION_OVERRIDE = re.compile(r"""hf_revision(?:=|: )['"]?([^\s'"]+)""")
"""A manifest records the override with "=" if it came from the command line, and with ": " if from a file."""


@dataclass(frozen=True)
class Weights:
    """The local Hugging Face folder that a run starts from, and a notice of its revision on the hub."""

    folder: str | None = None
    notice: str | None = None


def find_weights(request: Request, *, download: bool) -> Weights:
    """Locate `hf_model`, or a Hugging Face folder that is given as `checkpoint.pretrained_checkpoint`.

    Without `download`, only the config of a hub model is fetched.
    """
    weights = _locate_weights(request, download=download)
    if weights.folder:
        # This call refuses a quantization that cannot be read, before the slow import of Bridge.
        declared_quantization(Path(weights.folder), hub.read_config(weights.folder))
    return weights


def _locate_weights(request: Request, *, download: bool) -> Weights:
    paths = [as_text(each.typed()) for each in request.overrides if each.key == "checkpoint.pretrained_checkpoint"]
    name = request.selected("hf_model")
    revision = request.selected("hf_revision")
    if revision and (not name or hub.is_local(name)):
        raise MegaplugError(f"hf_revision={revision} would have no effect: hf_model names no hub repository. Drop it.")
    if not name:
        hf_folders = (path for path in paths if isinstance(path, str) and hub.is_model_folder(path))
        return Weights(next(hf_folders, None))
    if paths:
        raise MegaplugError(f"hf_model={name} and checkpoint.pretrained_checkpoint both name weights. Keep one.")

    fetch = hub.fetch if download else hub.fetch_config
    if hub.is_local(name):
        return Weights(fetch(name))
    if any(each.key == "model.hf_model_revision" for each in request.overrides) and not revision:
        raise MegaplugError(f"model.hf_model_revision does not choose the revision of {name}. Set hf_revision.")
    snapshot = _snapshot_of_earlier_run(request, name, revision)
    if snapshot:
        commit = hub.commit_of(snapshot, name)
        is_complete = hub.is_model_folder(snapshot) and has_all_files(Path(snapshot))
        folder = snapshot if is_complete else fetch(name, commit)
        return Weights(folder, f"{name} stays at revision {commit}, which this run began with.")
    folder = fetch(name, revision)
    return Weights(folder, f"{name} is at revision {hub.commit_of(folder, name)}.")


def _snapshot_of_earlier_run(request: Request, name: str, revision: str | None) -> str | None:
    """Return the hub snapshot of the run in `request.out`, unless the user now names another repository or revision.

    The same branch or tag as before counts as the same revision, even if it has moved since.
    """
    manifest = RunFolder(Path(request.out)).read_manifest() if request.out else None
    if not manifest:
        return None
    folder = manifest["config"]["checkpoint"]["pretrained_checkpoint"]
    matches = [_REVISION_OVERRIDE.match(override) for override in manifest["overrides"]]
    earlier_revisions = [match[1] for match in matches if match] or ["main"]
    commit = hub.commit_of(folder, name)
    if commit and revision in (None, commit, *earlier_revisions):
        return folder
    return None


def check_weights(
    request: Request, config: Config, components: Components, *, described: bool, downloaded: bool
) -> Findings:
    """Check the starting weights and the checkpoint paths.

    Unless they were `downloaded`, the weights of `hf_model` may still be on the hub. `described` says that the plan is
    for another machine than this one.
    """
    findings = Findings()
    checkpoint = config.checkpoint
    if lacks_base(config):
        # Neither a weight format nor a generator can start from a Megatron checkpoint.
        needs_hf_model = weight_format(components.backends) or components.generator
        alternative = "" if needs_hf_model else " or checkpoint.pretrained_checkpoint"
        message = f"LoRA needs weights to adapt. Set hf_model=FOLDER_OR_NAME{alternative}."
        findings.add([message], only_warn=described)
        return findings

    folder = checkpoint.pretrained_checkpoint
    pending_model = None if downloaded else request.selected("hf_model")
    findings.problems.extend(checkpoint_problems(checkpoint, pretrained=not pending_model, out=request.out))
    try:
        if pending_model and hub.lacks_weights(pending_model, folder):
            findings.problems.append(hub.no_weights_message(pending_model))
    except MegaplugError as error:
        # A described machine has its own cache and network, so it may reach the hub although this one cannot.
        findings.add([str(error)], only_warn=described)
    if hub.is_model_folder(folder):
        # A run downloads the files that the hub's cache lacks, so their absence is no problem yet.
        awaits_download = pending_model and not hub.is_local(pending_model) and not has_all_files(Path(folder))
        if not awaits_download:
            with findings.problems.collect():
                WeightFolder(folder)
    return findings


def lacks_base(config: Config) -> bool:
    """Whether this is a LoRA run without weights to adapt."""
    return config.peft is not None and config.checkpoint.pretrained_checkpoint is None


def recipe_warnings(request: Request, config: Config, provider: ModelProvider | None) -> Iterator[str]:
    """Warn where the user's overrides have turned the recipe into something that it was not written for."""
    recipe = request.recipe.record
    if recipe.task == "peft" and config.peft is None:
        yield "This is a PEFT recipe, but peft is null, so every weight is trained."
    has_added_lora = recipe.task == "sft" and config.peft is not None
    if has_added_lora and "optimizer.lr" not in request.given and config.optimizer.lr < 5e-5:
        yield f"optimizer.lr={config.optimizer.lr:g} was chosen for training every weight. LoRA usually takes 1e-4."
    name = request.selected("hf_model")
    if name and not provider:
        yield (
            f"Recipe {recipe.name} builds its own model, and that is what was checked. hf_model={name} supplies "
            "only the weights and the tokenizer, and must have the same architecture."
        )
