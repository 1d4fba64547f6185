"""Staging a recipe without starting it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from launcher.errors import ClusterFailure, Finding
from launcher.operations.cluster.choice import choose_cluster
from launcher.operations.cluster.survey import select_nodes, survey_cluster
from launcher.operations.context import Context
from launcher.operations.staging.stage import stage
from launcher.planning.cluster.survey import Survey
from launcher.planning.recipe.intent import Intent
from launcher.planning.staging.needs import Needs, model_drift, needs_everywhere, obstacles


@dataclass(frozen=True)
class Synced:
    cluster: str
    state: Needs  # afterwards
    copied: Mapping[str, int]  # bytes of the model, by node
    left_out: Sequence[Finding]


async def sync(
    context: Context, intent: Intent, cluster: str | None, only: Sequence[str]
) -> Synced:
    """On every node, since where it will run depends on which GPUs are free by then."""
    context.enforce(intent.findings)
    survey, nodes, left_out = await survey_for(context, intent, cluster, only)
    needs = needs_everywhere(intent, survey, nodes)
    context.enforce(obstacles(intent, survey, needs))
    copied = await stage(context, intent, survey, needs, model=True)
    state = needs_everywhere(intent, await survey_again(context, intent, survey, nodes), nodes)
    context.enforce(model_drift(intent, state))
    return Synced(survey.cluster.name, state, copied, left_out)


async def survey_for(
    context: Context, intent: Intent, cluster: str | None, only: Sequence[str]
) -> tuple[Survey, list[str], list[Finding]]:
    """Also gives the chosen nodes that answer, and the problems of those that do not."""
    chosen = await choose_cluster(context, intent, cluster, ())
    names = [node.name for node in select_nodes(chosen.nodes, only)]
    survey = await survey_cluster(context, chosen, intent.interest)
    problems = [survey.problems[name] for name in names if name in survey.problems]
    if len(problems) == len(names):
        raise ClusterFailure(*problems)
    return survey, [name for name in names if name in survey.facts], problems


async def survey_again(
    context: Context, intent: Intent, survey: Survey, nodes: Sequence[str], *hashed: str
) -> Survey:
    interest = replace(intent.interest, hashed=hashed) if hashed else intent.interest
    survey = await survey_cluster(context, survey.cluster, interest, survey.problems)
    if lost := [survey.problems[name] for name in nodes if name in survey.problems]:
        raise ClusterFailure(*lost)
    return survey
