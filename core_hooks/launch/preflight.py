"""Plan a run, and tell the user what is about to train."""

import textwrap
from collections.abc import Collection
from typing import TextIO

from core_hooks.api.secrets import hide_secrets, without_secrets
from core_hooks.config.components import choose_components
from core_hooks.contracts import CONVERGENCE_SELECTORS
from core_hooks.plan.plan import Plan
from core_hooks.plan.weights import find_weights
from core_hooks.request.request import Request
from core_hooks.runs.checkpoints import checkpoint_in
from core_hooks.runs.checksums import require_intact
from core_hooks.runs.resume import GO_BACK
from core_hooks.search.fit_speedups import plan_fitted_run
from core_hooks.stack.probe import this_machine


def announce(request: Request, terminal: TextIO | None, *, imports: bool = True) -> None:
    """Print what is known before planning. `imports` says that an import of Bridge comes next."""
    print_lines(terminal, *request.all_notices())
    if imports:
        print_lines(terminal, f"{request.recipe.exact_name}: importing Megatron")


def refuse_early_mistakes(request: Request) -> None:
    """Raise the errors that planning finds before it imports Bridge, so that they need not wait for a fork server."""
    choose_components(request, this_machine())
    find_weights(request, download=False)


def preflight(request: Request, terminal: TextIO | None, ranks: int | None) -> Plan:
    """Return the checked plan, and summarise it on the `terminal`. `ranks` is the world size, if already fixed."""
    plan = plan_fitted_run(request, this_machine(), ranks=ranks, terminal=terminal)
    print_lines(terminal, *(notice for notice in plan.request.notices if notice not in request.notices))
    plan.checked()
    if plan.start.is_complete and terminal:
        # No rank will load the last checkpoint of a complete run, so it is verified here.
        last_checkpoint = checkpoint_in(plan.config.checkpoint.load, plan.start.step)
        if last_checkpoint:
            require_intact(last_checkpoint, GO_BACK)
    print_lines(terminal, *_summary(plan), *(f"warning: {warning}" for warning in plan.warnings))
    return plan


def restart_notice(variables: Collection[str]) -> str:
    return _wrap_indented(
        f"importing again, with {', '.join(variables)} set from the start; export these to save that time"
    )


def _summary(plan: Plan) -> list[str]:
    if plan.start.is_complete:
        lines = [f"{plan.folder.path} is complete at step {plan.start.step}. Raise train.train_iters to train further."]
        if plan.start.changes:
            lines.append(
                _wrap_indented(f"changed since, with no effect on its weights: {'; '.join(plan.start.changes)}")
            )
        return lines
    lines = [f"  {slot}: {each['name']} ({each['reason']})" for slot, each in plan.components.describe().items()]
    lines += [_wrap_indented(notice) for notice in plan.notices]
    lines += platform_lines(plan)
    lines += [f"  {line}" for line in plan.data.report]
    lines += _change_lines(plan)
    lines.append(f"  weights: {_describe_weights(plan)}")
    memory = f", about {plan.memory['total']:.1f} GiB each" if plan.memory else ""
    lines.append(f"  ranks: {plan.world_size}{memory}; log: {plan.folder.log_file()}")
    if plan.components.platform.record.device == "cuda":
        lines.append("The first step takes minutes if its kernels are not compiled and cached yet.")
    return lines


def _change_lines(plan: Plan) -> list[str]:
    """List how the run differs from its recipe, and from the run that it resumes."""
    lines = []
    overrides = [
        str(each)
        for each in plan.request.overrides
        if each.key in CONVERGENCE_SELECTORS or each.key.startswith("objective.")
    ]
    overrides += [f"{key} {old} -> {new}" for key, (old, new) in without_secrets(plan.convergence_changes).items()]
    if overrides:
        lines.append(_wrap_indented(f"overrides that change convergence: {'; '.join(overrides)}"))
    resume_changes = [f"{key} {old} -> {new}" for key, (old, new) in plan.start.changes.items()]
    if resume_changes:
        lines.append(_wrap_indented(f"changed since the checkpoint: {'; '.join(resume_changes)}"))
    earlier_callbacks = plan.start.earlier.get("settings", {}).get("callbacks", {})
    dropped = earlier_callbacks.keys() - plan.settings.callbacks.keys()
    if dropped:
        lines.append(f"  callbacks that ran before, and do not now: {', '.join(sorted(dropped))}")
    return lines


def _describe_weights(plan: Plan) -> str:
    checkpoint = plan.config.checkpoint
    if plan.start.step:
        return f"resuming from step {plan.start.step}"
    if checkpoint.load not in (None, checkpoint.save):
        return checkpoint.load
    return checkpoint.pretrained_checkpoint or "RANDOM; hf_model=FOLDER_OR_NAME starts from trained ones"


def platform_lines(plan: Plan) -> list[str]:
    platform = plan.components.platform.record
    lines = [f"  {platform.name}: {note}" for note in platform.notes]
    changes = [f"{key}={after}" for key, (_, after) in without_secrets(plan.platform_changes).items()]
    if changes:
        lines.append(_wrap_indented(f"{platform.name} set {', '.join(changes)}"))
    return lines


def _wrap_indented(text: str) -> str:
    return textwrap.fill(
        text, 120, initial_indent="  ", subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
    )


def print_lines(terminal: TextIO | None, *lines: str) -> None:
    """Print the lines with any secrets hidden. Without a `terminal`, print nothing."""
    if terminal and lines:
        print(*hide_secrets(lines), sep="\n", file=terminal, flush=True)
