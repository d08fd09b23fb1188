"""`megaplug plan` finds the fastest layouts in which a job fits its GPUs."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from core_hooks.api.errors import MegaplugError
from core_hooks.api.machine import Machine
from core_hooks.api.secrets import hide_secrets
from core_hooks.check.positions import exceeded_positions, how_to_extend
from core_hooks.config.build import lacks_data
from core_hooks.estimate.node import ranks_per_node
from core_hooks.estimate.speed.cards import nearest_known_gpu
from core_hooks.launch.launcher import ask_worker
from core_hooks.launch.worker import Worker
from core_hooks.plan.build import plan_without_data
from core_hooks.plan.weights import check_weights
from core_hooks.registry.catalog import Catalog
from core_hooks.registry.discovery import discover
from core_hooks.request.request import Request
from core_hooks.search import Layout, find_layouts
from core_hooks.search.lengths import RowContents
from core_hooks.stack.probe import this_machine
from core_hooks.verbs.models import rank_overrides, recipe_for


def plan(
    model: str,
    overrides: Sequence[str] = (),
    *,
    on: str | None = None,
    seq_length: int | None = None,
    lora: bool | int = False,
    disable: Sequence[str] = (),
    plugins: Sequence[str | Path] = (),
) -> dict[str, Any]:
    """Find the best layouts for a model or a recipe, here or `on` hardware such as "h100:8". Raise if none fits.

    `lora` is True, or the LoRA rank. The result has the `plans`, fastest first, the `hardware` and the `notices`.
    """
    catalog = Catalog(discover(disable, [str(file) for file in plugins]))
    hardware = this_machine().hardware if on is None else catalog.hardware(on)
    if not hardware.is_gpu:
        raise MegaplugError("There is no GPU to plan for. Name some, as in --on h100:8.")
    if seq_length is not None and seq_length < 1:
        raise MegaplugError(f"--seq-length must be at least 1, not {seq_length}.")
    recipe, cli_overrides = recipe_for(catalog, model, lora=bool(lora))
    cli_overrides += rank_overrides(lora)
    if seq_length:
        cli_overrides.append(f"model.seq_length={seq_length}")
    cli_overrides += overrides
    request = Request.create(recipe, cli_overrides, disable=disable, plugins=plugins)
    flags = ["--lora"] if lora is True else []
    values = {"--lora": lora is not True and lora, "--seq-length": seq_length, "--on": on}
    flags += [f"{flag}={value}" for flag, value in values.items() if value]
    command = ["megaplug", "plan", str(model), *overrides, *flags, *_plugin_flags(request)]
    return ask_worker(request, _in_worker, on=on, cli_overrides=cli_overrides, command=command)


def _in_worker(worker: Worker, on: str | None, cli_overrides: list[str], command: list[str]) -> dict[str, Any]:
    """Return the result of `plan`.

    The printed commands repeat `cli_overrides`, the request's overrides as typed. A refusal may repeat `command`.
    """
    request = worker.request
    machine = this_machine() if on is None else Machine.described(request.catalog.hardware(on))
    search = find_layouts(request, machine, machine.hardware.count)
    if search.refusal:
        raise MegaplugError(search.refusal.message(command))
    rows = search.rows
    assert rows, "A search that has layouts has timed them."
    notices = [*request.all_notices(), *_notices(request, machine, search.layouts[0], rows)]
    if rows.error:
        notices.append(f"The speeds do not use the data's lengths. {rows.error}")
    plans = [_describe_layout(request, machine, cli_overrides, layout) for layout in search.layouts]
    return {
        "hardware": str(machine.hardware),
        "notices": notices,
        "plans": [{**each, "sample_lengths": rows.describe()} for each in plans],
    }


def _describe_layout(
    request: Request, machine: Machine, cli_overrides: Sequence[str], layout: Layout
) -> dict[str, Any]:
    ranks = machine.hardware.count
    overrides = hide_secrets([*cli_overrides, *layout.overrides])
    # Slurm gives every node the same number of GPUs, so that number must divide the ranks.
    gpus_per_node = max(count for count in range(1, ranks_per_node(machine, ranks) + 1) if ranks % count == 0)
    if ranks > gpus_per_node:
        verb = "sbatch"
        flags = ["--nodes", str(ranks // gpus_per_node), "--gpus-per-node", str(gpus_per_node)]
    else:
        verb = "run"
        flags = ["--nproc", str(ranks)]
    flags += _plugin_flags(request)
    return {
        "recipe": request.recipe_name,
        **asdict(layout),
        "overrides": overrides,
        "tokens_per_second_per_gpu": layout.tokens_per_second / ranks,
        "command": shlex.join(["megaplug", verb, request.recipe_name, *overrides, *flags]),
    }


def _plugin_flags(request: Request) -> list[str]:
    return [*(f"--plugin={file}" for file in request.plugin_files), *(f"--disable={name}" for name in request.disable)]


def _notices(request: Request, machine: Machine, best: Layout, rows: RowContents) -> Iterator[str]:
    """Say what a run of the best layout would still lack, and what limits the estimates."""
    hardware = machine.hardware
    sized = plan_without_data(request.with_overrides(best.overrides), machine, ranks=hardware.count)
    config = sized.config
    source = sized.components.source
    findings = check_weights(request, config, sized.components, described=True, downloaded=False)
    yield from (*sized.warnings, *findings.problems, *findings.warnings)
    longest = max(rows.whole_samples.counts) if rows.whole_samples else config.model.seq_length
    longest = min(longest, config.model.seq_length)
    if positions := exceeded_positions(config, longest, request.given):
        yield (
            f"A run refuses samples beyond the model's {positions:,} positions. For {longest:,} tokens, "
            f"{how_to_extend(config, positions, longest)}."
        )
    if sized.components.generator:
        needs = "" if config.checkpoint.pretrained_checkpoint else ", which needs a model from hf_model=FOLDER_OR_NAME"
        yield f"The speeds leave out generating answers{needs}."
        if sized.components.objective.record.choose_sizes:
            yield "These keep the recipe's learning rate and batch. `megaplug train` chooses them for this objective."
    elif config.peft is None and not config.checkpoint.pretrained_checkpoint:
        yield "These start from random weights. Add hf_model=FOLDER_OR_NAME to start from trained ones."
    if source and lacks_data(config, source):
        fields = ", ".join(f"dataset.{name}" for name in source.alternatives)
        yield f"Add the data to a command, with {'one of ' if len(source.alternatives) > 1 else ''}{fields}."
    if config.train.global_batch_size < hardware.count:
        yield (
            f"A step has {config.train.global_batch_size} rows, too few to give each GPU one. "
            "A larger train.global_batch_size may be much faster, but changes convergence."
        )
    if all(each.key != "speedups" for each in request.overrides) and "speedups" not in request.recipe.record.components:
        yield "This recipe runs without speedups. Add speedups=auto to plan with them."
    known_gpu = nearest_known_gpu(hardware)
    if known_gpu != hardware.name:
        yield f"The rates of {hardware.name} are not known, so the speeds are those of {known_gpu}."
