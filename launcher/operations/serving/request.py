"""What `serve` is asked for, and the plan that this gives on a cluster."""

import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from launcher.errors import BadInput, Finding, errors_in
from launcher.operations.cluster.survey import select_nodes
from launcher.planning.cluster.survey import Survey
from launcher.planning.layout.plan import Plan
from launcher.planning.layout.planner import make_plan
from launcher.planning.recipe.intent import Intent
from launcher.planning.recipe.secrets import Secrets
from launcher.planning.running.redaction import redactor


@dataclass(frozen=True)
class Request:
    intent: Intent
    secrets: Secrets
    cluster: str | None = None
    nodes: Sequence[str] = ()
    force: bool = False
    wait: bool = True
    patience: float = math.inf  # seconds without progress
    show_logs: bool = False
    settings: Sequence[str] = ()  # from --set, which a dry run repeats

    def require_secrets(self) -> None:
        if unset := errors_in(self.secrets.findings):
            raise BadInput(*unset)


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


def findings_on_lost_nodes(request: Request, survey: Survey) -> list[Finding]:
    """A node that cannot be used is only a warning, unless the deployment may be running on it."""
    launches = survey.deployment(request.intent.name).launches
    involved = {member.node for launch in launches if launch.alive for member in launch.members}
    return [
        replace(problem, message=f"{request.intent.name} may still run there: {problem.message}")
        if name in involved
        else replace(problem, severity="warning", message=f"left out: {problem.message}")
        for name, problem in survey.problems.items()
    ]
