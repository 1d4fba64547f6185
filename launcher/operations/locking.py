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
from launcher.errors import ClusterFailure, Finding, error
from launcher.node import lock
from launcher.operations.context import Context
from launcher.operations.events import Stage
from launcher.operations.tasks import in_background

_YIELD_SECONDS = 5  # for the loser of a race to let go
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
    context: Context, nodes: Sequence[Node], name: str, doing: str
) -> AsyncIterator[dict[str, Finding]]:
    """Holds the lock on every node that answers. Gives the problems of those that do not."""
    me = f"{getpass.getuser()}@{socket.gethostname()} ({doing}, process {os.getpid()})"
    context.emit(Stage("connecting and locking"))
    claims = [_Claim(node, asyncio.Event()) for node in nodes]
    async with in_background(*(_hold(context, claim, name, me) for claim in claims)):
        for claim in claims:
            await claim.answered.wait()
        await _settle([claim for claim in claims if not claim.problem], name)
        yield {claim.node.name: claim.problem for claim in claims if claim.problem}


async def _settle(claims: list[_Claim], name: str) -> None:
    """Two who start together each get some nodes. The first machine by name decides."""
    claims.sort(key=lambda claim: claim.machine)
    deadline = time.monotonic() + _YIELD_SECONDS
    while refused := [claim for claim in claims if claim.rival]:
        if refused[0] is claims[0] or time.monotonic() > deadline:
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
                answer = await anext(held.lines(), b"")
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
