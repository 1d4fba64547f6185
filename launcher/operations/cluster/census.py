"""Finding deployments by asking the nodes, with no recipe and no memory of our own."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from launcher.config.cluster import Cluster, ClusterFile, Node
from launcher.errors import BadInput, ClusterFailure, Finding, error
from launcher.node import docker, docker_errors
from launcher.node.command import Command
from launcher.node.record import FoundContainer
from launcher.operations.cluster.survey import other_cluster_of
from launcher.operations.context import Context
from launcher.planning.running.deployments import Deployment, gather_deployments, no_such_deployment
from launcher.transport.fanout import each

Listing = list[FoundContainer] | ClusterFailure
Answer = list[FoundContainer] | Finding  # a node's containers, or why it could not tell


@dataclass(frozen=True)
class Census:
    cluster: Cluster
    deployments: Mapping[str, Deployment]
    problems: Mapping[str, Finding]  # by node, for those that could not tell

    @cached_property
    def nodes(self) -> Mapping[str, Node]:
        return {node.name: node for node in self.cluster.nodes}


async def list_containers(context: Context, node: Node, name: str | None) -> list[FoundContainer]:
    return await _ask(context, node, docker.list_containers(name))


async def _ask(context: Context, node: Node, listing: Command) -> list[FoundContainer]:
    reply = await context.fleet.run(node, listing)
    if not reply.ok:
        raise ClusterFailure(docker_errors.failure(node.name, "list containers", reply))
    found, unreadable = docker.read_containers(reply.text.split("\n"), node.name)
    if unreadable:
        raise ClusterFailure(
            error(
                "labels-unreadable",
                f"{', '.join(unreadable)} has labels that this version cannot read",
                "upgrade the launcher to the version that started it",
                node=node.name,
            )
        )
    return found


async def _glance(context: Context, nodes: Sequence[Node], name: str | None) -> list[Listing]:
    """Inspects the containers only if one has a death to explain or a secret to hide."""

    async def inspect(node: Node, listing: Listing) -> Listing:
        if isinstance(listing, ClusterFailure):
            raise listing
        return listing and await _ask(context, node, docker.inspect(c.id for c in listing))

    listings = await each(nodes, lambda node: _ask(context, node, docker.list_briefly(name)))
    found = (c for listing in listings if isinstance(listing, list) for c in listing)
    if all(c.running and not c.record.secret_names for c in found):
        return listings
    return await each(zip(nodes, listings, strict=True), lambda pair: inspect(*pair))


async def take_census(
    context: Context, cluster: Cluster, name: str | None = None, *, brief: bool = False
) -> Census:
    """A brief one may lack the containers' images, commands, variables and start times."""
    if brief:
        results = await _glance(context, cluster.nodes, name)
    else:
        results = await each(cluster.nodes, lambda node: list_containers(context, node, name))
    answers = {
        node.name: result.findings[0] if isinstance(result, ClusterFailure) else result
        for node, result in zip(cluster.nodes, results, strict=True)
    }
    return census_of(context.inventory.file, cluster, answers)


def census_of(file: ClusterFile, cluster: Cluster, answers: Mapping[str, Answer]) -> Census:
    nodes = {node.name: node for node in cluster.nodes}
    problems = {name: answer for name, answer in answers.items() if isinstance(answer, Finding)}
    listed = {name: answer for name, answer in answers.items() if isinstance(answer, list)}
    own = (
        container
        for name, containers in listed.items()
        for container in containers
        if not other_cluster_of(container, nodes[name], cluster, file)
    )
    return Census(cluster, gather_deployments(own, listed, problems), problems)


async def search(
    context: Context, name: str | None, cluster: str | None, *, brief: bool = False
) -> list[Census]:
    """Every cluster, unless one is named. A name must not be in two."""
    clusters = context.inventory.file.named_or_all(cluster)
    censuses = await asyncio.gather(*(take_census(context, c, name, brief=brief) for c in clusters))
    found = {
        c.cluster.name: c.deployments[name] for c in censuses if name and name in c.deployments
    }
    # A failed start on one cluster does not hide what runs on another.
    homes = [home for home, deployment in found.items() if deployment.alive] or list(found)
    if len(homes) > 1:
        raise BadInput(
            error(
                "ambiguous-deployment",
                f"{name} runs on more than one cluster: {', '.join(homes)}",
                "choose one with --cluster",
            )
        )
    return [census for census in censuses if not homes or census.cluster.name in homes]


async def locate(context: Context, name: str, cluster: str | None) -> tuple[Census, Deployment]:
    censuses = await search(context, name, cluster)
    if name in censuses[0].deployments:
        return censuses[0], censuses[0].deployments[name]
    raise ClusterFailure(*problems_of(censuses) or [await absent(context, name, cluster)])


def problems_of(censuses: Sequence[Census]) -> list[Finding]:
    return [problem for census in censuses for problem in census.problems.values()]


async def deployment_names(context: Context, cluster: str | None) -> list[str]:
    censuses = await search(context, None, cluster, brief=True)
    return sorted({name for census in censuses for name in census.deployments})


async def absent(context: Context, name: str, cluster: str | None) -> Finding:
    return no_such_deployment(name, await deployment_names(context, cluster))


def only_cluster(context: Context, name: str | None) -> Cluster:
    """For commands that must not guess which cluster is meant."""
    file = context.inventory.file
    if name or len(file.clusters) == 1:
        return file.cluster(name or file.clusters[0].name)
    names = ", ".join(cluster.name for cluster in file.clusters)
    raise BadInput(
        error(
            "cluster-needed", "there are several clusters", f"add --cluster, with one of: {names}"
        )
    )
