"""Keeping a failed group's logs on the operator's machine."""

import os
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from launcher.config.cluster import Node
from launcher.errors import warning
from launcher.node import docker, log
from launcher.node.command import Reply
from launcher.node.record import FoundContainer
from launcher.operations.context import Context
from launcher.planning.running.deployments import Launch
from launcher.planning.running.redaction import redactor_for
from launcher.transport.fanout import every

_LINES_SAVED = 10_000


async def save_logs(
    context: Context, launch: Launch, nodes: Mapping[str, Node], folder: Path
) -> tuple[Path, ...]:
    """The end of each rank's last run, without secrets, for the owner's eyes only."""

    async def fetch(found: FoundContainer) -> Reply:
        command = docker.logs(found.name, tail=_LINES_SAVED, since=found.started_at)
        return await context.fleet.run(nodes[found.record.node], replace(command, timeout=30))

    replies, redact = await every(launch.containers, fetch), redactor_for(launch.containers)
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    paths = tuple(folder / f"{now}-{found.name}.log" for found in launch.containers)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path, reply in zip(paths, replies, strict=True):
            with open(path, "w", encoding="utf-8", opener=_privately) as file:
                for entry in log.entries_of(reply.stdout):
                    print(entry.time, redact(entry.written), file=file)
    except OSError as problem:
        # No reason to stay down: a container keeps its log across restarts.
        message = f"the logs cannot be saved here: {problem}"
        context.emit(warning("logs-not-saved", message, "give another --log-dir"))
        return ()
    return paths


def _privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
