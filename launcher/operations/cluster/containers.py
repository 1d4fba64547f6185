"""Starting, stopping and removing containers, on all of their nodes at once."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from launcher.config.cluster import Node
from launcher.errors import ClusterFailure, Finding, error
from launcher.node import docker, docker_errors
from launcher.node.command import Command
from launcher.node.record import FoundContainer, Record
from launcher.operations.concurrency import uninterrupted
from launcher.operations.context import Context
from launcher.operations.events import Timing
from launcher.planning.layout.plan import Container
from launcher.transport.fanout import every

# A head shuts its group down in good order. SGLang's workers ignore the signal and wait for it.
_HEAD_GRACE = 10
_WORKER_GRACE = 2


@dataclass(frozen=True)
class Handle:
    """A container, whether it was just planned or found."""

    node: Node
    name: str
    record: Record
    since: str = ""  # its log before this time belongs to an earlier run

    @staticmethod
    def planned(container: Container) -> "Handle":
        return Handle(container.node, container.spec.name, container.spec.record)

    @staticmethod
    def found(container: FoundContainer, nodes: Mapping[str, Node]) -> "Handle":
        record = container.record
        return Handle(nodes[record.node], container.name, record, container.started_at)


async def start(context: Context, containers: Sequence[Container]) -> None:
    context.emit(Timing("starting containers"))
    starts = [(container.node, docker.start(container.spec)) for container in containers]
    await uninterrupted(every(starts, lambda pair: _claim_and_start(context, *pair)))


async def restart(
    context: Context, containers: Sequence[FoundContainer], nodes: Mapping[str, Node]
) -> dict[str, str]:
    """Stopped containers keep their secrets too. Returns when each started, by its node's clock."""
    starts = [(nodes[container.record.node], docker.restart(container)) for container in containers]
    said = await uninterrupted(every(starts, lambda pair: _claim_and_start(context, *pair)))
    return {container.name: time for container, time in zip(containers, said, strict=True)}


def claim_lost(what: str, node: str | None = None) -> Finding:
    """`serve` answers this by planning again."""
    message = f"another deployment has just taken {what}"
    return error("claim-lost", message, "serve again, to be placed elsewhere", node=node)


async def _claim_and_start(context: Context, node: Node, command: Command) -> str:
    reply = await context.fleet.run(node, command)
    if reply.exit_code == docker.CLAIM_LOST:
        raise ClusterFailure(claim_lost(reply.text.strip().replace(":", " "), node.name))
    if not reply.ok:
        raise ClusterFailure(docker_errors.failure(node.name, "start the container", reply))
    return reply.text.strip()


async def stop(context: Context, handles: Iterable[Handle], *, gently: bool = True) -> None:
    async def stop_on(batch: list[Handle]) -> None:
        context.emit(Timing("stopping containers"))
        names: dict[int, list[str]] = {}
        for handle in batch:
            grace = _WORKER_GRACE if handle.record.rank else _HEAD_GRACE
            names.setdefault(grace * gently, []).append(handle.name)
        commands = (docker.stop(group, grace) for grace, group in names.items())
        await every(commands, lambda command: _insist(context, batch[0].node, command, "stop"))

    await uninterrupted(every(_by_node(handles), stop_on))


async def remove(context: Context, handles: Iterable[Handle]) -> None:
    async def remove_on(batch: list[Handle]) -> None:
        await _insist(context, batch[0].node, docker.remove(h.name for h in batch), "remove")

    await uninterrupted(every(_by_node(handles), remove_on))


async def _insist(context: Context, node: Node, command: Command, verb: str) -> None:
    """A container that is gone already is no failure, and one that is going is waited for."""
    for _ in range(50):
        reply = await context.fleet.run(node, command)
        said = reply.stderr.decode(errors="replace").splitlines()
        complaints = [line for line in said if "No such container" not in line]
        if reply.ok or (said and not complaints):
            return
        if not any("already in progress" in line for line in complaints):
            break
        await asyncio.sleep(0.2)
    raise ClusterFailure(docker_errors.explain(node.name, f"{verb} a container", complaints))


def _by_node(handles: Iterable[Handle]) -> list[list[Handle]]:
    batches: dict[str, list[Handle]] = {}
    for handle in handles:
        batches.setdefault(handle.node.name, []).append(handle)
    return list(batches.values())
