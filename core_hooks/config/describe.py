"""A recipe's final config as on its own hardware, whatever this machine lacks."""

from typing import Any

from core_hooks import upstream
from core_hooks.api.errors import MegaplugError
from core_hooks.api.machine import Hardware, Machine
from core_hooks.api.records import Platform
from core_hooks.config.components import choose_platform
from core_hooks.plan import Plan
from core_hooks.stack.probe import this_machine


def describe_recipe(plan: Plan) -> dict[str, Any]:
    recipe = plan.recipe.record
    hardware = Hardware.parse(recipe.hardware)
    if (name := plan.selected("platform")) not in (None, "auto"):
        wants_gpu = plan.catalog.find(Platform, name, "platform").record.device == "cuda"
        hardware = hardware if wants_gpu == hardware.is_gpu else Hardware.parse("h100" if wants_gpu else "cpu")
    machine = Machine.described(hardware)
    platform = choose_platform(plan, machine)
    _importer(plan, platform.record).activate()
    upstream.check()

    from core_hooks.config.draft import Draft, build_draft
    from core_hooks.config.layout import world_size
    from core_hooks.config.resolve import resolve
    from core_hooks.config.tree import plain

    def new_draft() -> Draft:
        draft = build_draft(plan, machine, platform, download=False)
        if draft.config.peft is not None and draft.config.checkpoint.pretrained_checkpoint is None:
            draft.config.checkpoint.pretrained_checkpoint = "WEIGHTS"  # Bridge insists on a name
        return draft

    with upstream.as_on(hardware):
        draft = new_draft()
        ranks = world_size(draft.config, fixed=plan.nproc, preferred=hardware.count)
        resolve(draft, new_draft, ranks)
    return {
        **plan.identity(),
        "hardware": f"{hardware.name}:{ranks}",
        "notices": plan.all_notices(),
        "components": draft.components,
        "config": plain(draft.config),
    }


def _importer(plan: Plan, platform: Platform) -> Platform:
    """The platform that can import Bridge here. Without Transformer Engine only the CPU one can."""
    machine = this_machine()
    if platform.device == "cpu" or platform.unavailable(machine) is None:
        return platform
    try:
        return plan.catalog.find(Platform, "cpu", "platform").record
    except MegaplugError as error:
        if machine.has("transformer-engine"):
            return platform
        raise MegaplugError(f"Importing Bridge takes Transformer Engine or a CPU platform plugin. {error}") from None
