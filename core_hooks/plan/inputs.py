"""Stage 4 of planning: check the weights and the checkpoints, and whether the data suits the run."""

from core_hooks.check.loggers import logger_problems
from core_hooks.check.positions import position_problems
from core_hooks.check.schedule import epoch_warnings, too_few_samples_problems
from core_hooks.plan.findings import has_trained
from core_hooks.plan.plan import Plan
from core_hooks.plan.weights import check_weights


def check_inputs(plan: Plan, *, downloaded: bool) -> Plan:
    """Return the plan with what these checks find. `downloaded` says that stage 1 has fetched a hub model's weights."""
    request = plan.request
    config = plan.config
    findings = check_weights(
        request, config, plan.components, described=plan.machine.is_described, downloaded=downloaded
    )

    only_warn = has_trained(request, config)
    findings.add(position_problems(config, plan.data, request.given), only_warn=only_warn)
    epochs = plan.length.epochs
    epoch_size = plan.length.epoch_size
    if plan.has_valid_values and epochs and epoch_size:
        source = plan.components.source
        makes_rows = bool(source and source.callback)
        findings.warnings.extend(epoch_warnings(config, plan.world_size, epochs, epoch_size, makes_rows=makes_rows))
        findings.add(too_few_samples_problems(config, plan.world_size, epochs, epoch_size), only_warn=only_warn)

    if not plan.machine.is_described:
        findings.problems.extend(logger_problems(config))
    return plan.with_findings(findings)
