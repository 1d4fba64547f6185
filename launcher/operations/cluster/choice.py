"""Which cluster a recipe is served on."""

import asyncio
from collections.abc import Sequence

from launcher.config.cluster import Cluster, ClusterFile
from launcher.errors import BadInput, Finding, error
from launcher.operations.cluster.survey import assume_survey, select_nodes, survey_cluster
from launcher.operations.context import Context
from launcher.operations.events import Step
from launcher.planning.cluster.survey import Survey
from launcher.planning.layout.placement import NoRoom, place
from launcher.planning.recipe.intent import Intent


async def choose_cluster(
    context: Context, intent: Intent, named: str | None, nodes: Sequence[str], *, probe: bool = True
) -> Cluster:
    """Touches no node unless there is a choice to make."""
    file = context.inventory.file
    if name := cluster_asked_for(file, intent, named):
        cluster = file.cluster(name)
    else:
        _require_candidates(file)
        if len(file.clusters) == 1:
            cluster = file.clusters[0]
        else:
            cluster = await _choose_automatically(context, intent, nodes, probe)
        context.emit(Step(f"using the cluster {cluster.name}"))
    offered = len(select_nodes(cluster.nodes, nodes))
    needed = max(pool.required_nodes or 1 for pool in intent.pools)
    if needed > offered:
        raise BadInput(
            error(
                "too-few-nodes",
                f"{intent.name} needs {needed} nodes, and {cluster.name} offers {offered}",
                "lower required_nodes, or use more nodes",
                where=intent.loaded.where("required_nodes"),
            )
        )
    return cluster


def cluster_asked_for(file: ClusterFile, intent: Intent, option: str | None) -> str | None:
    """None leaves the choice open, as `auto` does unless a cluster has that name."""
    name = option or intent.recipe.cluster or "auto"
    return name if name != "auto" or any(each.name == name for each in file.clusters) else None


def _require_candidates(file: ClusterFile) -> None:
    if not any(cluster.name in file.nccl for cluster in file.clusters):
        names = ", ".join(cluster.name for cluster in file.clusters)
        raise BadInput(
            error(
                "no-automatic-cluster",
                f"no cluster has an [nccl.NAME] table, so none is chosen automatically: {names}",
                f'add --cluster NAME, or an empty [nccl."{file.clusters[0].name}"] to cluster.toml',
            )
        )


async def _choose_automatically(
    context: Context, intent: Intent, nodes: Sequence[str], probe: bool
) -> Cluster:
    file = context.inventory.file
    select_nodes((node for cluster in file.clusters for node in cluster.nodes), nodes)
    surveys: list[Survey] = await asyncio.gather(
        *(
            survey_cluster(context, c, intent.interest) if probe else assume_survey(context, c)
            for c in file.clusters
        )
    )
    for survey in surveys:
        if survey.deployment(intent.name).alive:
            context.emit(Step(f"{intent.name} already runs on {survey.cluster.name}"))
            return survey.cluster

    chosen: Cluster | None = None
    obstacles: list[Finding] = []
    for survey in surveys:
        cluster, reason = survey.cluster, ""
        if chosen:
            reason = f"{chosen.name} comes first"
        elif cluster.name not in file.nccl:
            reason = f"it has no [nccl.{cluster.name}] table"
        else:
            try:
                place(intent, survey, {node.name for node in select_nodes(cluster.nodes, nodes)})
                chosen = cluster
            except (NoRoom, BadInput) as refusal:
                obstacles += refusal.findings
                first = refusal.findings[0]
                reason = f"{first.node}: {first.message}" if first.node else first.message
        if reason:
            context.emit(Step(f"skipping the cluster {cluster.name}: {reason}"))
    if not chosen:
        raise NoRoom(*obstacles)
    return chosen
