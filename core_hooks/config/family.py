"""Under a generic recipe, give a Hugging Face model the provider that knows its family."""

from dataclasses import replace

from core_hooks.api.errors import MegaplugError
from core_hooks.api.records import ModelProvider
from core_hooks.config.components import Choice, Components
from core_hooks.request import hub
from core_hooks.request.request import Request


def with_family(request: Request, components: Components, folder: str | None) -> Components:
    if not (folder and request.recipe.record.generic) or request.selected("model"):
        return components
    kind = hub.read_config(folder).get("model_type")
    found = [entry for entry in request.catalog.entries(ModelProvider) if kind in entry.record.model_types]
    if len(found) > 1:
        choices = " or ".join(f"model={entry.exact_name}" for entry in found)
        raise MegaplugError(f"More than one plugin builds {kind} models. Add {choices}.")
    return replace(components, model=Choice(found[0], f"it builds {kind} models")) if found else components
