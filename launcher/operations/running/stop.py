"""Removing deployments, and confirming that they are gone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from launcher.errors import Finding, error, info, warning
from launcher.operations.cluster import containers
from launcher.operations.cluster.census import (
    Census,
    deployment_names,
    only_cluster,
    problems_of,
    search,
    take_census,
)
from launcher.operations.cluster.containers import Handle
from launcher.operations.cluster.locking import Locked, deployment_lock
from launcher.operations.context import Context
from launcher.planning.running.deployments import Deployment, name_from
from launcher.planning.wording import shell_word
from launcher.transport.fanout import each

_SERVE_ENDS_WITHIN = 5  # seconds


@dataclass(frozen=True)
class Stopped:
    names: list[str]
    findings: list[Finding]


async def stop(context: Context, name: str, cluster: str | None) -> Stopped:
    censuses = await search(context, name, cluster, brief=True)
    census = censuses[0]
    if not (deployment := census.deployments.get(name)):
        rivals = [f for each_one in censuses for f in await _rivals(context, each_one, name)]
        findings = [*rivals, *map(_unconfirmed, problems_of(censuses))]
        return Stopped([], findings or await _what_else_is_there(context, name, cluster))
    findings = await _remove(context, census, [deployment])
    findings += await _rivals(context, census, name)
    members = [member for launch in deployment.launches for member in launch.members]
    if all(deployment.current.values()) and all(m.state != "unknown" for m in members):
        findings += (replace(problem, severity="warning") for problem in census.problems.values())
    else:
        findings += map(_unconfirmed, census.problems.values())
        unlisted = {m.node for m in members if m.state == "unknown"} if not census.problems else ()
        findings += (
            error(
                "node-unlisted",
                f"{name} also runs on {node}, which this cluster.toml does not list",
                "add the node to the cluster, and stop again",
                node=node,
            )
            for node in unlisted
        )
    return Stopped([name], findings)


async def stop_all(context: Context, cluster: str | None) -> Stopped:
    census = await take_census(context, only_cluster(context, cluster), brief=True)
    findings = await _remove(context, census, list(census.deployments.values()))
    return Stopped(
        list(census.deployments), [*findings, *map(_unconfirmed, census.problems.values())]
    )


async def _remove(
    context: Context, census: Census, deployments: Sequence[Deployment]
) -> list[Finding]:
    by_node: dict[str, list[Handle]] = {}
    for deployment in deployments:
        for found in deployment.containers:
            by_node.setdefault(found.record.node, []).append(Handle.found(found, census.nodes))

    async def clear(handles: list[Handle]) -> None:
        await containers.stop(context, handles)
        await containers.remove(context, handles)  # Docker answers only once they are gone

    failures = [failure for failure in await each(by_node.values(), clear) if failure]
    return [finding for failure in failures for finding in failure.findings]


async def _rivals(context: Context, census: Census, name: str) -> list[Finding]:
    """A `serve` ends when its containers go, but one that has none yet will still start them."""
    witness = [node for node in census.cluster.nodes if node.name not in census.problems][:1]
    try:
        async with deployment_lock(context, witness, name, "stop", _SERVE_ENDS_WITHIN):
            return []
    except Locked as locked:
        return [replace(f, message=f"{f.message}, which may start it") for f in locked.findings]


async def _what_else_is_there(context: Context, name: str, cluster: str | None) -> list[Finding]:
    """Stopping what is not there succeeds, so a slip would leave the GPUs held unnoticed.

    A name that is only alike is never offered: it may be somebody else's.
    """
    others = await deployment_names(context, cluster)
    message = f"there is no deployment {name}, only {', '.join(others)}"
    if (meant := name_from(name)) in others:
        return [warning("no-such-deployment", message, f"`launcher stop {shell_word(meant)}`")]
    return [info("no-such-deployment", message)] if others else []


def _unconfirmed(problem: Finding) -> Finding:
    return replace(
        problem,
        message=f"containers may still run there: {problem.message}",
        fix=f"{problem.fix}; then stop again",
    )
