"""Find the Hugging Face model that a run starts from, at the revision that it must have."""

import re
from dataclasses import dataclass
from pathlib import Path

from core_hooks.api.errors import MegaplugError
from core_hooks.config import hub
from core_hooks.config.scalars import as_text
from core_hooks.plan import Plan
from core_hooks.runs.folder import RunFolder

_NAMED_REVISION = re.compile(r"""hf_revision(?:=|: )['"]?([^\s'"]+)""")
"""As a manifest records that override, from the command line or from a file."""


@dataclass(frozen=True)
class Weights:
    folder: str | None = None
    notice: str | None = None


def find_weights(plan: Plan, *, download: bool) -> Weights:
    """`hf_model`, or Bridge's own field when it names such a folder. Unless `download`, only its config is fetched."""
    given = [as_text(each.typed()) for each in plan.overrides if each.key == "checkpoint.pretrained_checkpoint"]
    name, revision = plan.selected("hf_model"), plan.selected("hf_revision")
    if revision and (not name or hub.is_local(name)):
        raise MegaplugError(f"hf_revision={revision} would have no effect: hf_model names no hub repository. Drop it.")
    if not name:
        return Weights(next((path for path in given if isinstance(path, str) and hub.is_model_folder(path)), None))
    if given:
        raise MegaplugError(f"hf_model={name} and checkpoint.pretrained_checkpoint both name weights. Keep one.")
    fetch = hub.fetch if download else hub.fetch_config
    if hub.is_local(name):
        return Weights(fetch(name))
    if any(each.key == "model.hf_model_revision" for each in plan.overrides) and not revision:
        raise MegaplugError(f"model.hf_model_revision does not choose the revision of {name}. Set hf_revision.")
    if began_with := _first_snapshot(plan, name, revision):
        commit = hub.commit_of(began_with, name)
        is_whole = hub.is_model_folder(began_with) and hub.has_weights(began_with)
        notice = f"{name} stays at revision {commit}, which this run began with."
        return Weights(began_with if is_whole else fetch(name, commit), notice)
    folder = fetch(name, revision)
    return Weights(folder, f"{name} is at revision {hub.commit_of(folder, name)}.")


def _first_snapshot(plan: Plan, name: str, revision: str | None) -> str | None:
    """That of the run in `plan.out`, unless the user now names another repository or revision.

    The same branch or tag as before is no other revision, wherever it has moved to.
    """
    if not (manifest := plan.out and RunFolder(Path(plan.out)).read_manifest()):
        return None
    folder = manifest["config"]["checkpoint"]["pretrained_checkpoint"]
    named = [match[1] for word in manifest["overrides"] if (match := _NAMED_REVISION.match(word))]
    commit = hub.commit_of(folder, name)
    return folder if commit and revision in (None, commit, *(named or ["main"])) else None
