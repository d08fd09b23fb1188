"""Stage 3 of planning: let the dataset check its files and fill its caches, and then the callbacks check theirs."""

from dataclasses import replace
from typing import TextIO

from core_hooks.config.build import lacks_data
from core_hooks.plan.findings import Findings
from core_hooks.plan.plan import Plan
from core_hooks.plan.terminal import showing_progress


def prepare_data(plan: Plan, *, optional: bool = False, terminal: TextIO | None = None) -> Plan:
    """Return the plan with its `data`. Naming none only warns if it is `optional`, or on a described machine."""
    if not plan.is_dataset_configured:
        return plan
    from core_hooks.builtin.datasets import prepare_unmanaged

    source = plan.components.source
    if (optional or plan.machine.is_described) and lacks_data(plan.config, source):
        return plan.with_findings(Findings(warnings=["No training data is named, so none was checked."]))

    findings = Findings()
    prepare = source.prepare if source else prepare_unmanaged
    with showing_progress(terminal), findings.problems.collect():
        plan = replace(plan, data=prepare(plan.config))
    if not (plan.problems or findings.problems):
        for callback in plan.settings.callbacks.values():
            with findings.problems.collect():
                callback.check_data(plan.config)
    return plan.with_findings(findings)
