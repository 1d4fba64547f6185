"""Every check, with nothing launched."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from launcher.config.cluster import Cluster, Node
from launcher.engines.catalog import ENGINES
from launcher.errors import ClusterFailure, Finding, errors_in, warning
from launcher.node import docker_errors, trial
from launcher.node.probe import Interest
from launcher.operations.cluster.choice import choose_cluster
from launcher.operations.cluster.reachability import Station, check_reachability
from launcher.operations.cluster.requirements import check_requirements
from launcher.operations.cluster.survey import select_nodes, survey_cluster
from launcher.operations.cluster.trials import run_trial
from launcher.operations.context import Context
from launcher.operations.serving.request import Request, findings_on_lost_nodes, plan_on
from launcher.operations.setup import deep
from launcher.planning.checks.cluster import Audit, audit_cluster
from launcher.planning.checks.launch import CURABLE, audit_launch
from launcher.planning.checks.trials import Meeting, image_at_hand, meetings_of, taken_ports
from launcher.planning.cluster.network import choose_network
from launcher.planning.cluster.survey import Survey
from launcher.planning.hostlist import fold
from launcher.planning.layout.hooks import plan_hooks
from launcher.planning.layout.placement import NoRoom
from launcher.planning.layout.plan import Plan
from launcher.planning.staging.needs import forecast, needs_of
from launcher.transport.fanout import each, every

_ACCESS = "SSH and Docker"
_GPU_TRIAL_SECONDS = 60


@dataclass(frozen=True)
class Checkup:
    cluster: str
    nodes: Sequence[str]
    audit: Audit
    bandwidths: Sequence[deep.Bandwidth] = ()

    @property
    def findings(self) -> list[Finding]:
        return list(dict.fromkeys(finding for found in self.audit.values() for finding in found))

    @property
    def well(self) -> list[str]:
        return [topic for topic, found in self.audit.items() if not found and topic != "plan"]


def clusters_to_check(context: Context, name: str | None, nodes: Sequence[str]) -> list[Cluster]:
    """All of the file's, less the nodes that were not asked for."""
    clusters = context.inventory.file.named_or_all(name)
    wanted = {node.name for node in select_nodes((n for c in clusters for n in c.nodes), nodes)}
    return [
        cluster.model_copy(
            update={"nodes": kept} | ({} if kept[0] is cluster.nodes[0] else {"master_ib_ip": None})
        )
        for cluster in clusters
        if (kept := tuple(node for node in cluster.nodes if node.name in wanted))
    ]


async def check_cluster(context: Context, cluster: Cluster) -> Checkup:
    interest = Interest(tuple(engine.default_image for engine in ENGINES.values()))
    survey = await survey_cluster(context, cluster, interest)
    audit = {_ACCESS: list(survey.problems.values())} | await _audit_nodes(context, survey)
    return Checkup(cluster.name, list(survey.nodes), audit)


async def check_recipe(context: Context, request: Request, *, thorough: bool) -> Checkup:
    """What `serve` would find, and with `thorough` what the image itself has to say."""
    intent = request.intent
    cluster = await choose_cluster(context, intent, request.cluster, request.nodes)
    survey = await survey_cluster(context, cluster, intent.interest)
    asked = [node.name for node in select_nodes(cluster.nodes, request.nodes)]
    audit = {"recipe": [*intent.findings, *request.secrets.findings]}
    try:
        plan = plan_on(request, survey)
    except NoRoom as refusal:
        # With no plan there are still the nodes, so that all that is wrong comes at once.
        survey = replace(survey, facts={n: survey.facts[n] for n in asked if n in survey.facts})
        audit |= {"room": list(refusal.findings)} | await _audit_nodes(context, survey)
        return Checkup(cluster.name, asked, audit)

    offered = set(asked)
    left_out = findings_on_lost_nodes(request, survey)
    audit[_ACCESS] = [f for f in left_out if f.node in offered or f.severity == "error"]
    audit |= audit_launch(intent, plan, plan.groups, survey)
    needs = needs_of(intent, survey, plan.runs)
    audit["staging"] = list(forecast(intent, survey, needs))
    if plan_hooks(context.inventory, cluster.name, intent, plan.groups):
        audit = {topic: list(map(_left_to_hooks, found)) for topic, found in audit.items()}
    audit |= await _try_plan(context, plan, survey, audit)
    bandwidths: list[deep.Bandwidth] = []
    # A container needs its image, and all that it mounts.
    unready = [name for _, names in needs.images for name in names]
    unready += [*needs.folder, *(needs.model if plan.model_path else ())]
    if thorough and unready:
        message = f"--deep ran nothing, as the recipe is not staged on {fold(unready)}"
        audit["flags"] = [warning("deep-skipped", message, "run `launcher sync RECIPE` first")]
    elif thorough:
        blocked = bool(errors_in(f for t in ("links", "reachability") for f in audit.get(t, ())))
        more, bandwidths = await deep.look_deeper(context, intent, plan, survey, blocked=blocked)
        audit |= more
    return Checkup(cluster.name, [node.name for node in plan.nodes], audit, bandwidths)


def _left_to_hooks(finding: Finding) -> Finding:
    if finding.code not in CURABLE or finding.severity != "error":
        return finding
    message = f"{finding.message}; that stops `serve`, unless a hook cures it"
    return replace(finding, severity="warning", message=message)


async def _audit_nodes(context: Context, survey: Survey) -> Audit:
    if not (nodes := survey.usable):
        return {}
    network = choose_network(nodes, survey)
    audit = audit_cluster(survey, network)
    gpus = {node.name: own[0].index for node in nodes if (own := survey.facts[node.name].gpus)}
    audit |= await _try_gpus(context, survey, gpus, {}, audit)
    if len(nodes) > 1:
        stations = [_station(n, network.links[n.name].address, survey, None) for n in nodes]
        audit["reachability"] = await _reach(context, survey, stations, survey.init_port)
    return audit


async def _try_plan(context: Context, plan: Plan, survey: Survey, so_far: Audit) -> Audit:
    specs = {container.node.name: container.spec for container in reversed(plan.containers)}
    gpus = {name: spec.record.gpus[0] for name, spec in specs.items() if spec.record.gpus}
    images = {name: spec.image for name, spec in specs.items()}
    audit = await _try_gpus(context, survey, gpus, images, so_far)

    present = [
        group
        for group in plan.groups
        if all(c.spec.image in survey.facts[c.node.name].images for c in group.containers)
    ]
    audit["images"] = so_far["images"] + await check_requirements(context, present)

    async def reach(meeting: Meeting) -> list[Finding]:
        stations = [_station(c.node, c.link.address, survey, c.spec.image) for c in meeting.parties]
        return await _reach(context, survey, stations, meeting.port, high_ports=meeting.high_ports)

    if meetings := meetings_of(plan):
        audit["reachability"] = [f for found in await every(meetings, reach) for f in found]
    return audit


def _station(node: Node, address: str, survey: Survey, preferred: str | None) -> Station:
    image = image_at_hand(survey.facts[node.name], preferred)
    return Station(node, address, partial(trial.on_host_network, image))


async def _reach(
    context: Context,
    survey: Survey,
    stations: Sequence[Station],
    port: int,
    *,
    high_ports: bool = True,
) -> list[Finding]:
    # A deployment that is still loading may be about to listen there.
    free = port not in taken_ports(survey.facts[stations[0].node.name])
    return await check_reachability(context, stations, port, hold_port=free, high_ports=high_ports)


async def _try_gpus(
    context: Context,
    survey: Survey,
    gpus: Mapping[str, int],
    preferred: Mapping[str, str],
    so_far: Audit,
) -> Audit:
    """Only Docker knows for certain whether it can give a container a GPU. None is used."""
    at_hand = {name: image_at_hand(survey.facts[name], preferred.get(name)) for name in gpus}
    images = {name: image for name, image in at_hand.items() if image}

    async def attempt(name: str) -> list[Finding]:
        options = ("--init", "--network", "none", "--gpus", f"device={gpus[name]}")
        command = trial.leashed(images[name], options, ("true",), _GPU_TRIAL_SECONDS)
        reply = await run_trial(context, survey.nodes[name], command)
        if reply.ok:
            return []
        finding = docker_errors.failure(name, "give a container a GPU", reply)
        if finding.code == "driver-too-old" and images[name] != preferred.get(name):
            return [warning("driver-too-old", f"{images[name]}: {finding.message}", node=name)]
        return [finding]

    if not images:
        return {}
    guessed = [finding for finding in so_far["GPU runtime"] if finding.node not in images]
    results = await each(images, attempt)
    tried = [f for r in results for f in (r.findings if isinstance(r, ClusterFailure) else r)]
    return {"GPU runtime": guessed + tried}
