"""What runs, and whether it works, from the nodes themselves."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, replace

from launcher.addresses import is_wildcard
from launcher.config.cluster import Node
from launcher.errors import ClusterFailure, Finding
from launcher.node import api, docker, docker_errors, epitaph, log
from launcher.node.record import FoundContainer, Record
from launcher.operations.cluster.census import Census, absent, problems_of, search
from launcher.operations.context import Context
from launcher.planning.running.deployments import ContainerState, Deployment, Launch
from launcher.planning.running.diagnosis import Witness, diagnose
from launcher.planning.running.health import (
    State,
    Verdict,
    find_strays,
    judge_absences,
    judge_answer,
    judge_deployment,
    judge_pause,
    judge_silence,
    judge_slots,
)
from launcher.planning.running.redaction import redactor_for
from launcher.transport.fanout import each

TOKEN_SECONDS = 10
_LINES_READ = 400


@dataclass(frozen=True)
class ContainerStatus:
    node: str
    role: str
    replica: int
    rank: int
    state: ContainerState
    gpus: tuple[int, ...]


@dataclass(frozen=True)
class DeploymentStatus:
    name: str
    cluster: str
    state: State
    finding: Finding | None
    url: str | None
    model: str
    fingerprint: str
    containers: tuple[ContainerStatus, ...]


@dataclass(frozen=True)
class Report:
    deployments: list[DeploymentStatus]
    findings: list[Finding]  # those that belong to no deployment


async def status(
    context: Context, name: str | None, cluster: str | None, timeout: float = TOKEN_SECONDS
) -> Report:
    censuses = await search(context, name, cluster, brief=True)
    deployments = await asyncio.gather(
        *(describe(context, c, d, timeout) for c in censuses for d in c.deployments.values())
    )
    problems = problems_of(censuses)
    if name and deployments:
        problems = [replace(p, severity="warning") for p in problems if p != deployments[0].finding]
    elif name and problems:
        home = next(census.cluster.name for census in censuses if census.problems)
        deployments = [DeploymentStatus(name, home, "unknown", problems[0], None, "", "", ())]
    elif name:
        problems = [await absent(context, name, cluster)]
    strays = [f for c in censuses for d in c.deployments.values() for f in find_strays(d)]
    return Report(deployments, [*problems, *strays])


async def describe(
    context: Context, census: Census, deployment: Deployment, timeout: float = TOKEN_SECONDS
) -> DeploymentStatus:
    launches = [launch for launch in deployment.current.values() if launch]
    judged = await asyncio.gather(
        *(examine(context, launch, census.nodes, census.problems, timeout) for launch in launches)
    )
    verdicts = dict(zip(launches, judged, strict=True))
    verdict = judge_deployment(judge_slots(deployment, verdicts, census.problems))
    head = deployment.front and deployment.front.head.container
    return DeploymentStatus(
        deployment.name,
        census.cluster.name,
        verdict.state,
        verdict.finding,
        await url_of(context, census.nodes[head.record.node], head.record) if head else None,
        verdict.model,
        deployment.fingerprint,
        tuple(
            ContainerStatus(
                m.node,
                *launch.record.slot,
                m.rank,
                m.state,
                m.container.record.gpus if m.container else (),
            )
            for launch in launches
            for m in launch.members
        ),
    )


async def url_of(context: Context, node: Node, record: Record) -> str:
    host = (
        (await context.fleet.endpoint(node)).hostname if is_wildcard(record.host) else record.host
    )
    return f"{record.url_at(host)}/v1"


async def examine(
    context: Context,
    launch: Launch,
    nodes: Mapping[str, Node],
    problems: Mapping[str, Finding],
    timeout: float = TOKEN_SECONDS,
) -> Verdict:
    """A group is ready when all of its containers run and it gives a token now."""
    if any(member.state == "exited" for member in launch.members):
        return Verdict("failed", await _post_mortem(context, launch, nodes))
    if verdict := judge_absences(launch, problems) or judge_pause(launch):
        return verdict
    head = launch.containers[0]
    command = api.check(head.name, head.record, timeout)
    try:
        async with context.fleet.stream(nodes[head.record.node], command) as stream:
            reply = await stream.wait()
    except ClusterFailure as failure:
        return Verdict("unknown", failure.findings[0])
    health = next(filter(None, map(api.read_health, reply.stdout.splitlines())), None)
    if not health:
        return judge_silence(head.record, reply.last_lines(2))
    detail = redactor_for(launch.containers)(health.detail)
    return judge_answer(head.record, replace(health, detail=detail))


async def _post_mortem(context: Context, launch: Launch, nodes: Mapping[str, Node]) -> Finding:
    redact = redactor_for(launch.containers)
    for found in launch.containers:
        if found.start_error:
            said = [redact(found.start_error)]
            return docker_errors.explain(found.record.node, "start the container", said)

    async def witness(found: FoundContainer) -> Witness:
        command = replace(docker.logs(found.name, tail=_LINES_READ), timeout=20)
        reply = await context.fleet.run(nodes[found.record.node], command)
        entries = log.entries_of(reply.stdout)
        lines = [
            redact(entry.text) for entry in entries if entry.time[:19] >= found.started_at[:19]
        ]
        exit_code = None if found.running else found.exit_code
        return Witness(found.record, lines, exit_code, found.out_of_memory)

    dead_first = sorted(launch.containers, key=lambda found: (found.running, found.finished_at))
    heard = await each(dead_first, witness)
    witnesses = [
        told if isinstance(told, Witness) else Witness(found.record, [], found.exit_code)
        for found, told in zip(dead_first, heard, strict=True)
    ]
    return epitaph.read(line for told in witnesses for line in told.lines) or diagnose(witnesses)
