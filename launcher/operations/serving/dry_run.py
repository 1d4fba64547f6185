"""Planning as `serve` would, with nothing changed."""

from collections.abc import Sequence
from dataclasses import dataclass

from launcher.errors import Finding
from launcher.operations.cluster.choice import choose_cluster
from launcher.operations.cluster.survey import assume_survey, survey_cluster
from launcher.operations.context import Context
from launcher.operations.events import Difference, Step
from launcher.operations.serving.request import (
    Request,
    findings_on_lost_nodes,
    plan_on,
    redactor_of,
)
from launcher.planning.checks.launch import check_launch
from launcher.planning.layout.hooks import HookRun, plan_hooks
from launcher.planning.layout.plan import Plan
from launcher.planning.layout.rollout import plan_rollout
from launcher.planning.staging.needs import (
    forecast,
    needs_of,
)


@dataclass(frozen=True)
class Rehearsal:
    plan: Plan
    hooks: list[HookRun]
    findings: list[Finding]
    sync: Sequence[str] = ()  # the command that must come first, if any


async def rehearse(context: Context, request: Request, *, probe: bool) -> Rehearsal:
    """Plans as `serve` would, and changes nothing."""
    intent = request.intent
    cluster = await choose_cluster(context, intent, request.cluster, request.nodes, probe=probe)
    survey = await (
        survey_cluster(context, cluster, intent.interest)
        if probe
        else assume_survey(context, cluster)
    )
    plan = plan_on(request, survey)
    rollout = plan_rollout(plan, survey)
    if rollout.kept or rollout.replaced:
        context.emit(Step(f"{plan.name} is running: stop it before you paste these commands"))
        context.emit(Difference(tuple(map(redactor_of(plan, survey), rollout.differences))))
    findings = findings_on_lost_nodes(request, survey)
    findings += check_launch(intent, plan, rollout.starting, survey)
    needs = needs_of(intent, survey, plan.runs)
    if probe:
        findings += forecast(intent, survey, needs)
    # Docker can pull for itself, and an engine can download. Neither can do these.
    sync_first = needs if probe else needs.folder or plan.model_path
    return Rehearsal(
        plan,
        plan_hooks(context.inventory, cluster.name, intent, plan.groups),
        findings,
        _sync_command(context, request, plan) if sync_first else (),
    )


def _sync_command(context: Context, request: Request, plan: Plan) -> list[str]:
    loaded, config = request.intent.loaded, context.inventory.path
    recipe = f"{loaded.path}:{loaded.variant}" if loaded.path.exists() else request.intent.model
    argv = ["launcher", "sync", recipe or "", "--cluster", plan.cluster]
    argv += ["--config", str(config)] if config else []
    argv += (word for node in plan.nodes for word in ("--node", node.name))
    return [*argv, *(word for setting in request.settings for word in ("--set", setting))]
