"""A plan against the nodes that it is about to start on."""

from collections.abc import Iterator, Sequence

from launcher.addresses import is_loopback
from launcher.errors import Finding, warning
from launcher.node.facts import NodeFacts
from launcher.node.probe import ASSUMED_GPUS
from launcher.planning.checks import gpus, hosts
from launcher.planning.checks.cluster import Audit, audit_fabric, audit_gpus
from launcher.planning.checks.fabric import Peer
from launcher.planning.checks.model import check_model
from launcher.planning.cluster.survey import Survey
from launcher.planning.hostlist import fold
from launcher.planning.layout.plan import Container, Group, Plan
from launcher.planning.recipe.intent import Intent

# A hook may put these right, so they are judged after the hooks have run.
CURABLE = frozenset(
    {"port-in-use", "gpu-busy", "path-missing", "cache-read-only", "disk-full", "disk-low"}
    | {"link-down", "mtu-differs", "rdma-port-down", "rdma-hca-unmatched", "rdma-devices-missing"}
    | {"rdma-wrong-gid", "image-differs"}
)


def check_launch(
    intent: Intent, plan: Plan, starting: Sequence[Group], survey: Survey
) -> list[Finding]:
    """What is wrong. What could not be told is left for `doctor` to say."""
    audit = audit_launch(intent, plan, starting, survey)
    problems = [f for found in audit.values() for f in found if f.severity != "info"]
    return list(dict.fromkeys([*plan.findings, *problems]))


def audit_launch(intent: Intent, plan: Plan, starting: Sequence[Group], survey: Survey) -> Audit:
    audit = {"plan": [*plan.findings, *_open_api(plan), *_assumptions(plan, survey)]}
    groups = [group for group in starting if group.sizes]
    containers = [container for group in starting for container in group.containers]
    if not containers or not survey.facts[containers[0].node.name].probed:
        return audit

    def facts_of(some: Sequence[Container]) -> dict[str, NodeFacts]:
        return {c.node.name: survey.facts[c.node.name] for c in some}

    engines = [container for group in groups for container in group.containers]
    on_gpus = [container for container in engines if container.spec.record.gpus]
    nodes, engine_nodes = facts_of(containers), facts_of(engines)
    asked = intent.recipe.resources
    audit |= audit_gpus(facts_of(on_gpus), (f for c in on_gpus for f in _busy(c, survey)))
    audit["disks"] = [f for n, facts in nodes.items() for f in hosts.check_disks(n, facts)]
    audit["paths"] = [f for n, facts in engine_nodes.items() for f in hosts.check_paths(n, facts)]
    audit["ports"] = [f for c in containers for f in hosts.check_ports(c.spec.record, survey)]
    audit["images"] = [
        finding
        for tag in dict.fromkeys(container.spec.image for container in containers)
        for finding in hosts.check_image(
            tag, facts_of([c for c in plan.containers if c.spec.image == tag])
        )
    ]
    if asked.cpu or asked.memory or asked.shm:
        audit["[resources]"] = [
            f for n, facts in engine_nodes.items() for f in hosts.check_resources(n, facts, asked)
        ]
    if groups:
        audit["model"] = list(check_model(intent, groups, survey))
    rdma_groups = [_peers(some, survey) for some in _talking_over_rdma(groups)]
    return audit | audit_fabric(nodes, _peers(containers, survey), rdma_groups)


def _busy(container: Container, survey: Survey) -> Iterator[Finding]:
    name, spec = container.node.name, container.spec
    return gpus.check_busy(name, survey.facts[name], spec.record.gpus, gpus.share_insisted_on(spec))


def _peers(containers: Sequence[Container], survey: Survey) -> list[Peer]:
    return [Peer(c.node.name, survey.facts[c.node.name], c.link, c.spec.env) for c in containers]


def _talking_over_rdma(groups: Sequence[Group]) -> list[Sequence[Container]]:
    """The ranks of each group, or with prefill and decode, all the engines."""
    if groups and groups[0].record.role != "engine":
        return [[container for group in groups for container in group.containers]]
    return [group.containers for group in groups if len(group.containers) > 1]


def _open_api(plan: Plan) -> Iterator[Finding]:
    heads = [group.containers[0].spec for group in reversed(plan.groups)]
    exposed = [head.record for head in heads if not is_loopback(head.record.host)]
    if exposed and not plan.containers[0].asks_for_key:
        yield warning(
            "api-without-key",
            f"all who can reach port {exposed[0].port} can use the API, as it has no key",
            "`export KEY=...`, and add `--set api_key_env=KEY`"
            + ("" if exposed[0].routed else "; or add `--set host=127.0.0.1`"),
            node=exposed[0].node,
        )


def _assumptions(plan: Plan, survey: Survey) -> Iterator[Finding]:
    unprobed = [node for node in plan.nodes if not survey.facts[node.name].probed]
    if not unprobed:
        return
    assumed = ["free GPUs and ports", "homes under /home", "an image with no wrapper"]
    if uncounted := [node.name for node in unprobed if node.gpus is None]:
        assumed.insert(0, f"{ASSUMED_GPUS} GPUs on {fold(uncounted)}")
    if unlinked := [c.node.name for c in plan.containers if c.link.interface is None]:
        assumed.append(f"that {fold(unlinked)} can do without an interface name")
    yield warning(
        "not-probed",
        f"no node was asked, so this assumes {', '.join(assumed)}",
        "leave out --no-probe, or set gpus, ib_ip and socket_ifname in cluster.toml",
    )
