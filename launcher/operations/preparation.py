"""From a request to a checked plan: what `serve` and its dry run have in common."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from launcher.config.cluster import Cluster
from launcher.errors import ClusterFailure, Finding, errors_in
from launcher.operations.choice import choose_cluster
from launcher.operations.context import Context
from launcher.operations.events import Difference, Step
from launcher.operations.survey import assume_survey, select_nodes, survey_cluster
from launcher.planning.checks.launch import check_launch
from launcher.planning.hooks import HookRun, plan_hooks
from launcher.planning.intent import Intent
from launcher.planning.plan import Plan
from launcher.planning.planner import make_plan
from launcher.planning.rollout import plan_rollout
from launcher.planning.secrets import Secrets, redactor
from launcher.planning.staging.needs import (
    describe,
    model_drift,
    needs_of_plan,
    obstacles,
    unavailable_images,
)
from launcher.planning.survey import Survey

PATIENCE_SECONDS = 900


@dataclass(frozen=True)
class Request:
    intent: Intent
    secrets: Secrets
    cluster: str | None = None
    nodes: Sequence[str] = ()
    force: bool = False
    wait: bool = True
    patience: float = PATIENCE_SECONDS
    show_logs: bool = False
    settings: Sequence[str] = ()  # from --set, which a dry run repeats


@dataclass(frozen=True)
class Rehearsal:
    plan: Plan
    hooks: list[HookRun]
    findings: list[Finding]
    sync: Sequence[str] = ()  # the command that must come first, if any


def plan_on(request: Request, survey: Survey, only: Collection[str] = ()) -> Plan:
    if request.nodes and not only:
        only = {node.name for node in select_nodes(survey.cluster.nodes, request.nodes)}
    # Later launches sort higher, whatever the operators' clocks say.
    earlier = [x.record.launch for x in survey.deployment(request.intent.name).launches]
    launch = max([time.time_ns() // 1_000_000, *(int(each) + 1 for each in earlier)])
    return make_plan(request.intent, request.secrets, survey, f"{launch:014}", only)


def redactor_of(plan: Plan, survey: Survey) -> Callable[[str], str]:
    """Hides the secrets of what runs, and of what is planned."""
    old = survey.deployment(plan.name).containers
    values = {value for container in old for value in container.secrets.values()}
    return redactor(values | plan.secret_values)


def unused_nodes(request: Request, survey: Survey) -> list[Finding]:
    """A node that cannot be used is only a warning, unless the deployment may be running on it."""
    launches = survey.deployment(request.intent.name).launches
    involved = {member.node for launch in launches if launch.alive for member in launch.members}
    return [
        replace(problem, message=f"{request.intent.name} may still run there: {problem.message}")
        if name in involved
        else replace(problem, severity="warning", message=f"left out: {problem.message}")
        for name, problem in survey.problems.items()
    ]


def enforce(
    context: Context, findings: Iterable[Finding], *, force: bool, later: Collection[str] = ()
) -> None:
    """Reports all findings at once, and stops at an error. Those in `later` are not yet due."""
    due = [finding for finding in findings if finding.code not in later]
    if force:
        due = [replace(f, severity="warning") if f.severity == "error" else f for f in due]
    for finding in due:
        if finding.severity != "error":
            context.emit(finding)
    if errors := errors_in(due):
        raise ClusterFailure(*errors)


async def look(
    context: Context, request: Request, cluster: Cluster, problems: Mapping[str, Finding]
) -> Survey:
    return await survey_cluster(context, cluster, request.intent.interest, problems)


async def rehearse(context: Context, request: Request, *, probe: bool) -> Rehearsal:
    """Plans as `serve` would, and changes nothing."""
    intent = request.intent
    cluster = await choose_cluster(context, intent, request.cluster, request.nodes, probe=probe)
    survey = await (
        look(context, request, cluster, {}) if probe else assume_survey(context, cluster)
    )
    plan = plan_on(request, survey)
    rollout = plan_rollout(plan, survey)
    if rollout.kept or rollout.replaced:
        context.emit(Step(f"{plan.name} is running: stop it before you paste these commands"))
        context.emit(Difference(tuple(map(redactor_of(plan, survey), rollout.differences))))
    findings = unused_nodes(request, survey)
    findings += check_launch(intent, plan, rollout.starting, survey)
    needs = needs_of_plan(intent, plan, survey)
    if probe:
        findings += [*obstacles(intent, survey, needs), *model_drift(intent, needs)]
        findings += unavailable_images(needs) if intent.recipe.offline else ()
        findings += describe(intent, needs)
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
