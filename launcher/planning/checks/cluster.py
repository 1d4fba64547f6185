"""A cluster by itself, with no recipe in mind."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

from launcher.errors import Finding
from launcher.node.facts import NodeFacts
from launcher.planning.checks import fabric, gpus, hosts
from launcher.planning.checks.fabric import Peer
from launcher.planning.cluster.network import Network
from launcher.planning.cluster.rails import choose_rails, network_env
from launcher.planning.cluster.survey import Survey

# Findings by what was checked. A topic that has none was found well.
Audit = dict[str, list[Finding]]


def audit_cluster(survey: Survey, network: Network) -> Audit:
    nodes, facts = survey.usable, survey.facts
    rails = choose_rails(nodes, survey, network)
    peers = []
    for node in nodes if len(nodes) > 1 else ():
        link = network.links[node.name]
        env = network_env(node, link, rails.ports[node.name]) | node.env
        peers.append(Peer(node.name, facts[node.name], link, env))
    with_gpus = {name: own for name, own in facts.items() if own.gpus}
    busy = (gpus.check_busy(n, own, [gpu.index for gpu in own.gpus]) for n, own in facts.items())
    audit = {
        "plan": [*network.findings, *rails.findings],
        **audit_gpus(with_gpus, chain.from_iterable(busy)),
        "GPU drivers": list(gpus.check_drivers(facts)),  # of the nodes without GPUs too
        "disks": [f for name, own in facts.items() for f in hosts.check_disks(name, own)],
        "paths": [f for name, own in facts.items() for f in hosts.check_paths(name, own)],
    }
    return audit | audit_fabric(facts, peers, [peers] if peers else [])


def audit_gpus(nodes: Mapping[str, NodeFacts], busy: Iterable[Finding]) -> Audit:
    if not nodes:
        return {}
    return {
        "GPU drivers": list(gpus.check_drivers(nodes)),
        "GPU runtime": list(gpus.check_runtime(nodes)),
        "GPU memory": [*busy, *gpus.check_unified_memory(nodes)],
    }


def audit_fabric(
    nodes: Mapping[str, NodeFacts], peers: Sequence[Peer], rdma_groups: Sequence[Sequence[Peer]]
) -> Audit:
    """`peers` talk over TCP, and each of `rdma_groups` within itself over RDMA, if it can."""
    audit: Audit = {}
    if len({peer.name for peer in peers}) > 1:
        audit |= {"links": list(fabric.check_links(peers)), "MTU": list(fabric.check_mtu(peers))}
    if rdma_groups:
        audit["RDMA"] = [finding for group in rdma_groups for finding in fabric.check_rdma(group)]
    rdma = any(peer.rails for group in rdma_groups for peer in group)
    return audit | {"limits": list(fabric.check_limits(nodes, rdma=rdma))}
