"""What a variant would be if it were served now, and whether it runs already."""

import contextlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from launcher.bench.names import is_temporary
from launcher.config.cluster import Cluster
from launcher.errors import LauncherError
from launcher.node.probe import Interest
from launcher.node.record import Record
from launcher.operations.cluster.choice import choose_cluster, cluster_asked_for
from launcher.operations.cluster.survey import select_nodes, survey_cluster
from launcher.operations.context import Context
from launcher.operations.serving.request import Request, plan_on
from launcher.planning.cluster.survey import Survey
from launcher.planning.layout.plan import Plan
from launcher.planning.running.deployments import Deployment


@dataclass(frozen=True)
class Identity:
    """Results count for each other only if all of these are equal."""

    fingerprint: str
    cluster: str
    hardware: str


@dataclass(frozen=True)
class Prospect:
    """Its fingerprint is final only where the image and the weights are in place."""

    request: Request
    survey: Survey
    plan: Plan
    running: Deployment | None = None  # somebody's deployment of the same thing

    @property
    def identity(self) -> Identity:
        records = [container.spec.record for container in self.plan.containers]
        return Identity(self.plan.fingerprint, self.plan.cluster, hardware(records, self.survey))


@dataclass
class Scout:
    """Probes once for all the variants that share an image and a model, until told to forget."""

    context: Context
    _surveys: dict[tuple[str, Interest], Survey] = field(default_factory=dict)

    def forget(self) -> None:
        self._surveys.clear()

    async def prospect(self, request: Request) -> Prospect:
        intent = request.intent
        for cluster in candidate_clusters(self.context, request):
            if found := _already_running(request, await self._survey(request, cluster)):
                return found
        quiet = replace(self.context, emit=lambda _: None)
        cluster = await choose_cluster(quiet, intent, request.cluster, request.nodes)
        request = replace(request, cluster=cluster.name)
        survey = await self._survey(request, cluster)
        # What was measured earlier needs no room now.
        return Prospect(request, survey, plan_on(request, _vacated(survey)))

    async def _survey(self, request: Request, cluster: Cluster) -> Survey:
        key = (cluster.name, request.intent.interest)
        if key not in self._surveys:
            self._surveys[key] = await survey_cluster(
                self.context, cluster, request.intent.interest
            )
        return self._surveys[key]


def candidate_clusters(context: Context, request: Request) -> Sequence[Cluster]:
    """Raises BadInput for a cluster or a node that the file does not have."""
    file = context.inventory.file
    clusters = file.named_or_all(cluster_asked_for(file, request.intent, request.cluster))
    select_nodes((node for cluster in clusters for node in cluster.nodes), request.nodes)
    return clusters


def renamed(request: Request, name: str) -> Request:
    return replace(request, intent=replace(request.intent, name=name))


def side_by_side(first: Prospect, second: Prospect) -> tuple[Prospect, Prospect] | None:
    """The two on nodes of their own, if there is room for that now."""
    if first.running or second.running or first.plan.cluster != second.plan.cluster:
        return first, second
    with contextlib.suppress(LauncherError):
        taken = {node.name for node in plan_on(first.request, first.survey).nodes}
        offered = select_nodes(second.survey.cluster.nodes, second.request.nodes)
        if others := {node.name for node in offered} - taken:
            plan_on(second.request, second.survey, others)
            return _confined(first, taken), _confined(second, others)
    return None


def hardware(records: Iterable[Record], survey: Survey) -> str:
    names: set[str] = set()
    for record in records:
        facts = survey.facts.get(record.node)
        names.update(gpu.name for gpu in (facts.gpus if facts else ()) if gpu.index in record.gpus)
    return " + ".join(sorted(names)) or "CPU"


def layout(plan: Plan) -> str:
    """Like "2 x prefill (TP 4), decode (TP 8 on 2 nodes)"."""
    pools: dict[str, int] = {}
    for group in plan.groups:
        if group.sizes:
            nodes, role = len(group.containers), group.record.role
            shape = f"{group.sizes}{f' on {nodes} nodes' * (nodes > 1)}"
            pool = shape if role == "engine" else f"{role} ({shape})"
            pools[pool] = pools.get(pool, 0) + 1
    return ", ".join(f"{count} x {pool}" if count > 1 else pool for pool, count in pools.items())


def model_config(prospect: Prospect) -> Mapping[str, object]:
    models = (facts.model for facts in prospect.survey.facts.values())
    return next((model.config for model in models if model), {})


def _already_running(request: Request, survey: Survey) -> Prospect | None:
    for name, deployment in survey.deployments.items():
        whole = all(launch and launch.whole for launch in deployment.current.values())
        # Another run's deployment is under that run's load, and goes when it ends.
        if whole and not is_temporary(name):
            with contextlib.suppress(LauncherError):
                plan = plan_on(renamed(request, name), survey)
                planned = {node.name for node in plan.nodes}
                nodes = {c.record.node for c in deployment.containers if c.running}
                if plan.fingerprint == deployment.fingerprint and planned == nodes:
                    return Prospect(
                        replace(request, cluster=plan.cluster), survey, plan, deployment
                    )
    return None


def _confined(prospect: Prospect, nodes: Collection[str]) -> Prospect:
    return replace(prospect, request=replace(prospect.request, nodes=sorted(nodes)))


def _vacated(survey: Survey) -> Survey:
    facts = {
        node: replace(
            found,
            containers=(),
            listening=frozenset(),
            gpus=tuple(replace(gpu, used=0) for gpu in found.gpus),
        )
        for node, found in survey.facts.items()
    }
    return replace(survey, facts=facts)
