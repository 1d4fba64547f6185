"""Writing cluster.toml from what the nodes report."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.config.cluster import ClusterFile, Node
from launcher.config.loaded import Inventory
from launcher.config.places import absolute, exists
from launcher.config.saving import replace_file
from launcher.config.validation import validate
from launcher.errors import BadInput, ClusterFailure, error
from launcher.node import docker_errors
from launcher.node.facts import NodeFacts
from launcher.node.probe import Interest
from launcher.operations.cluster.survey import probe_node
from launcher.operations.context import Context
from launcher.planning.checks.cluster import audit_cluster
from launcher.planning.cluster.first_file import cluster_toml, node_entries, node_keys
from launcher.planning.cluster.network import choose_network
from launcher.planning.cluster.survey import Survey
from launcher.transport.fanout import each, every


def target_of(explicit: Path | None, *, overwrite: bool) -> Path:
    """The file that later commands will read."""
    path = absolute(explicit or os.environ.get("LAUNCHER_CONFIG") or "cluster.toml")
    if exists(path) and not overwrite:
        raise _refusal(path)
    return path


def inventory_of_hosts(hosts: Sequence[str], name: str, path: Path) -> Inventory:
    data = {"clusters": [{"name": name, "nodes": node_entries(hosts)}]}
    file = validate(ClusterFile, data, path.parent, lambda _: "the command line", ())
    return Inventory(file, path, path.parent)


async def init(
    context: Context,
    path: Path,
    approve: Callable[[Mapping[str, str]], None],
    *,
    overwrite: bool,
) -> list[dict[str, Any]]:
    """Returns the nodes' keys. `approve` raises unless the unknown host keys are to be pinned."""
    file = context.inventory.file
    cluster = file.clusters[0]
    first = await each(cluster.nodes, lambda node: probe_node(context, node, Interest()))
    results = dict(zip((node.name for node in cluster.nodes), first, strict=True))
    keys = {node.name: key for node in cluster.nodes if (key := context.fleet.unknown_key(node))}
    failures = [r for n, r in results.items() if isinstance(r, ClusterFailure) and n not in keys]
    if failures:
        raise ClusterFailure(*(finding for failure in failures for finding in failure.findings))
    if keys:
        approve(keys)

    async def facts_of(node: Node) -> NodeFacts:
        known = results[node.name]
        return (
            known if isinstance(known, NodeFacts) else await probe_node(context, node, Interest())
        )

    nodes = tuple(n.model_copy(update={"host_key": keys.get(n.name)}) for n in cluster.nodes)
    facts = dict(zip(results, await every(nodes, facts_of), strict=True))
    survey = Survey(cluster.model_copy(update={"nodes": nodes}), file.init_port, facts)
    network = choose_network(nodes, survey)
    _write(path, cluster_toml(survey, network), overwrite=overwrite)

    # The file is right even so, which makes these warnings.
    audit = audit_cluster(survey, network)
    problems = [
        docker_errors.explain(name, "answer", [own.docker.problem])
        for name, own in facts.items()
        if own.docker.problem
    ]
    problems += (f for found in audit.values() for f in found if f.severity != "info")
    for finding in audit["plan"]:
        if finding.severity == "info":
            context.emit(finding)
    for finding in problems:
        context.emit(replace(finding, severity="warning"))
    return [node_keys(node, facts[node.name], network.links[node.name]) for node in nodes]


def _write(path: Path, text: str, *, overwrite: bool) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if overwrite:
            replace_file(path, text)
        else:
            with path.open("x", encoding="utf-8") as file:
                file.write(text)
    except OSError as problem:
        if exists(path) and isinstance(problem, FileExistsError):
            raise _refusal(path) from None
        message = f"{path} cannot be written: {problem.strerror}"
        raise BadInput(error("file-unwritable", message, "name another with --config")) from None


def _refusal(path: Path) -> BadInput:
    fix = "add --force to replace it, or name another file with --config"
    return BadInput(error("file-exists", f"{path} exists, and was left as it is", fix))
