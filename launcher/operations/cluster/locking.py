"""One operator at a time changes a deployment."""

import asyncio
import contextlib
import getpass
import os
import socket
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from launcher.config.cluster import Node
from launcher.errors import ClusterFailure, Finding, NodeUnreachable, error
from launcher.node import lock
from launcher.operations.concurrency import in_background
from launcher.operations.context import Context
from launcher.transport.fleet import Stream

_YIELD_SECONDS = 5  # for the loser of a race to let go
_WATCHER_SECONDS = 30  # a watcher holds the lock only while it starts containers
_ANSWER_SECONDS = 30
_RETRY_SECONDS = 0.2


class Locked(ClusterFailure):
    """Another command is changing the deployment."""


@dataclass
class _Claim:
    node: Node
    answered: asyncio.Event
    machine: str = ""
    rival: str | None = None
    problem: Finding | None = None


@contextlib.asynccontextmanager
async def deployment_lock(
    context: Context, nodes: Sequence[Node], name: str, doing: str, patience: float = 0
) -> AsyncIterator[dict[str, Finding]]:
    """Holds the lock on every node that answers. Gives the problems of those that do not."""
    me = lock.holder(getpass.getuser(), socket.gethostname(), doing, os.getpid())
    claims = [_Claim(node, asyncio.Event()) for node in nodes]
    async with in_background(*(_hold(context, claim, name, me) for claim in claims)):
        for claim in claims:
            await claim.answered.wait()
        await _settle([claim for claim in claims if not claim.problem], name, patience)
        yield {claim.node.name: claim.problem for claim in claims if claim.problem}


async def _settle(claims: list[_Claim], name: str, patience: float) -> None:
    """Two who start together each get some nodes. The first machine by name decides."""
    claims.sort(key=lambda claim: claim.machine)
    began = time.monotonic()
    while refused := [claim for claim in claims if claim.rival]:
        allowance = 0 if refused[0] is claims[0] else _YIELD_SECONDS
        if lock.is_watcher(refused[0].rival or ""):
            allowance = _WATCHER_SECONDS
        if time.monotonic() - began >= max(allowance, patience):
            raise Locked(
                error(
                    "deployment-locked",
                    f"{name} is being changed by {refused[0].rival}",
                    "wait for that command to end, or interrupt it",
                    node=refused[0].node.name,
                )
            )
        await asyncio.sleep(_RETRY_SECONDS)


async def _hold(context: Context, claim: _Claim, name: str, me: str) -> None:
    """Keeps asking, so that the lock is taken again after a dropped connection."""
    while True:
        try:
            async with context.fleet.stream(
                claim.node, lock.hold(name, me), tethered=False
            ) as held:
                answer = await _first_line(held, claim.node)
                claim.machine, rival = lock.read_answer(answer)
                claim.rival = None if rival == me else rival  # a machine may be listed twice
                claim.answered.set()
                while not rival:
                    await asyncio.sleep(lock.HEARTBEAT_SECONDS)
                    await held.write(b"\n")
        except ClusterFailure as failure:
            if not claim.answered.is_set():
                claim.problem = failure.findings[0]
                return
        finally:
            claim.answered.set()
        await asyncio.sleep(_RETRY_SECONDS)


async def _first_line(stream: Stream, node: Node) -> bytes:
    try:
        return await asyncio.wait_for(anext(stream.lines(), b""), _ANSWER_SECONDS)
    except asyncio.TimeoutError:
        raise NodeUnreachable(
            error(
                "no-shell",
                f"the login worked, but its shell said nothing for {_ANSWER_SECONDS} s",
                "look for a hung home directory, or a start-up file that waits",
                node=node.name,
            )
        ) from None
