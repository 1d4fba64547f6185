"""Steering a running router away from groups that are about to stop, and back to new ones."""

from collections.abc import Iterable
from typing import Any

from launcher.engines.routers import ROUTERS
from launcher.engines.sglang import BOOTSTRAP_OFFSET
from launcher.errors import ClusterFailure, warning
from launcher.node import api
from launcher.node.record import Record
from launcher.operations.cluster.containers import Handle
from launcher.operations.context import Context

_DRAIN_SECONDS = 120
_NOTICE_SECONDS = 30


async def withdraw(context: Context, router: Handle, groups: Iterable[Record]) -> None:
    """Sends them no more requests, and lets those that they have run to their end."""
    removable = [g for g in groups if ROUTERS[router.record.engine].takes_back(g.role)]
    if problem := await _order(context, router, "withdraw", removable, _DRAIN_SECONDS):
        context.emit(
            warning(
                "drain-incomplete",
                f"a replica is stopped with requests that may be cut short: {problem}",
                "have clients retry, or change the recipe at a quieter time",
                node=router.node.name,
            )
        )


async def enlist(context: Context, router: Handle, groups: Iterable[Record]) -> None:
    """Returns once the router sends them requests. Those that it has already are left alone."""
    if problem := await _order(context, router, "enlist", groups, _NOTICE_SECONDS):
        context.emit(
            warning(
                "replica-unrouted",
                f"a replica serves, but may get no requests: {problem}",
                "check that the router's node reaches the replica's port, and serve again",
                node=router.node.name,
            )
        )


async def _order(
    context: Context, router: Handle, do: str, groups: Iterable[Record], seconds: float
) -> str | None:
    """What went wrong, if anything. The router's own health checks and retries still apply."""
    if not (workers := [_worker(group) for group in groups if group.routed]):
        return None
    command = api.steer(router.name, router.record, do, workers, seconds)
    try:
        reply = await context.fleet.run(router.node, command)
    except ClusterFailure as failure:
        return str(failure)
    said = " ".join(reply.last_lines(1))
    # A router that has stopped sends nothing, and will start again with its whole list.
    return None if reply.ok or "is not running" in said else said


def _worker(group: Record) -> dict[str, Any]:
    worker: dict[str, Any] = {"url": group.upstream_url}
    if group.role != "engine":
        worker["worker_type"] = group.role
    if group.role == "prefill":
        worker["bootstrap_port"] = group.init_port + BOOTSTRAP_OFFSET
    return worker
