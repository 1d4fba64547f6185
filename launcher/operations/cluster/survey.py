"""Asking a cluster's nodes for their facts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from launcher.config.cluster import Cluster, ClusterFile, Node
from launcher.errors import BadInput, ClusterFailure, Finding, error
from launcher.node import docker_errors
from launcher.node.facts import NodeFacts
from launcher.node.probe import Interest, assume_facts, is_local_model, probe, read_facts
from launcher.node.record import FoundContainer
from launcher.operations.context import Context
from launcher.planning.cluster.survey import Survey
from launcher.planning.hostlist import expand, fold
from launcher.transport.fanout import each


async def probe_node(context: Context, node: Node, interest: Interest) -> NodeFacts:
    reply = await context.fleet.run(node, probe(node, interest))
    try:
        return read_facts(node.name, reply.text, interest.revision)
    except (ValueError, LookupError) as problem:
        raise ClusterFailure(
            error(
                "probe-failed",
                f"the node's report could not be read: {problem}",
                "check that it runs Linux, with a POSIX sh and coreutils",
                node=node.name,
                evidence=reply.last_lines(),
            )
        ) from problem


async def survey_cluster(
    context: Context,
    cluster: Cluster,
    interest: Interest,
    known_problems: Mapping[str, Finding] | None = None,
) -> Survey:
    """Nodes with a known problem are not waited for a second time."""
    problems, facts = dict(known_problems or {}), {}
    nodes = [node for node in cluster.nodes if node.name not in problems]
    results = await each(nodes, lambda node: probe_node(context, node, interest))
    file = context.inventory.file
    for node, result in zip(nodes, results, strict=True):
        if isinstance(result, ClusterFailure):
            problems[node.name] = result.findings[0]
        elif result.docker.problem:
            problems[node.name] = docker_errors.explain(
                node.name, "answer", [result.docker.problem]
            )
        else:
            # To this cluster, another's deployment is a stranger that holds GPUs and ports.
            containers = tuple(
                replace(c, record=replace(c.record, deployment=f"{c.record.deployment} of {other}"))
                if (other := other_cluster_of(c, node, cluster, file))
                else c
                for c in result.containers
            )
            facts[node.name] = replace(result, containers=containers)
    return Survey(cluster, file.init_port, _less_copyable(facts, interest.model), problems)


def _less_copyable(facts: dict[str, NodeFacts], model: str | None) -> dict[str, NodeFacts]:
    """A model's path is not missing if it can be copied from another node, or from here."""
    if not (model and is_local_model(model)):
        return facts
    if not (any(each.model for each in facts.values()) or Path(model).expanduser().exists()):
        return facts
    return {
        name: replace(each, missing_paths=tuple(p for p in each.missing_paths if p != model))
        for name, each in facts.items()
    }


async def assume_survey(context: Context, cluster: Cluster) -> Survey:
    facts = {
        node.name: assume_facts(node, node.ssh_user or (await context.fleet.endpoint(node)).user)
        for node in cluster.nodes
    }
    return Survey(cluster, context.inventory.file.init_port, facts)


def other_cluster_of(
    container: FoundContainer, node: Node, cluster: Cluster, file: ClusterFile
) -> str | None:
    """One machine may be in two clusters. A name that another file gave the cluster is no other."""
    for other in file.clusters:
        if other.name == container.record.cluster != cluster.name and any(
            (n.ssh_ip, n.ssh_port) == (node.ssh_ip, node.ssh_port) for n in other.nodes
        ):
            return other.name
    return None


def select_nodes(nodes: Iterable[Node], wanted: Sequence[str]) -> list[Node]:
    """The nodes that --node names, or all of them."""
    nodes = list(nodes)
    known = {node.name for node in nodes}
    names = {name for entry in wanted for name in ([entry] if entry in known else expand(entry))}
    if unknown := names - known:
        raise BadInput(
            error(
                "unknown-node",
                f"there is no node {', '.join(sorted(unknown))} here",
                f"use one of: {fold(node.name for node in nodes)}",
            )
        )
    return [node for node in nodes if not names or node.name in names]
