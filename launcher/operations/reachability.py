"""Whether the nodes of a group can open connections to each other."""

import contextlib
import json
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from launcher.config.cluster import Node
from launcher.errors import ClusterFailure, Finding, error, info
from launcher.node.api import python
from launcher.node.command import Command
from launcher.operations.context import Context
from launcher.planning.hostlist import fold
from launcher.transport.fanout import every
from launcher.transport.fleet import Stream

_ALL_PAIRS_UP_TO = 16


@dataclass(frozen=True)
class Station:
    node: Node
    address: str
    run: Callable[[Sequence[str]], Command]  # makes a command of an argv that needs Python


@dataclass(frozen=True)
class _Path:
    target: Station
    port: int
    label: str
    listens: bool  # else a refusal says nothing about a firewall


async def check_reachability(
    context: Context, stations: Sequence[Station], meeting_port: int, *, hold_port: bool
) -> list[Finding]:
    """The first station is the head. `hold_port` listens on the meeting port in its stead."""
    async with contextlib.AsyncExitStack() as streams:

        async def open_station(index: int) -> tuple[Stream, AsyncIterator[bytes], Any]:
            station, mode = stations[index], "hold" if hold_port and index == 0 else "observe"
            argv = (*python("reach.py"), station.address, str(0 if index else meeting_port), mode)
            stream = await streams.enter_async_context(
                context.fleet.stream(station.node, station.run(argv))
            )
            lines = stream.lines()
            return stream, lines, await _reply(lines, station)

        async def try_paths(index: int) -> list[tuple[Station, _Path, str]]:
            paths = [
                _Path(stations[peer], opened[peer][2][0], "high ports", listens=True)
                for peer in _peers(index, len(stations))
            ]
            if index:
                paths.append(
                    _Path(stations[0], meeting_port, f"port {meeting_port}", opened[0][2][1])
                )
            stream, lines, _ = opened[index]
            await stream.write(
                json.dumps([[p.target.address, p.port] for p in paths]).encode() + b"\n"
            )
            outcomes = await _reply(lines, stations[index])
            return [(stations[index], *pair) for pair in zip(paths, outcomes, strict=True)]

        try:
            opened = await every(range(len(stations)), open_station)
            tried = await every(range(len(stations)), try_paths)
        except ClusterFailure as failure:
            nodes = fold(finding.node or "" for finding in failure.findings)
            return [info("network-unchecked", f"the network could not be tested from {nodes}")]
    return _blocked([attempt for attempts in tried for attempt in attempts])


def _peers(index: int, count: int) -> list[int]:
    """A large group tests the head against all, and each node against the next."""
    everyone = index == 0 or count <= _ALL_PAIRS_UP_TO
    return sorted(set(range(count) if everyone else (0, (index + 1) % count)) - {index})


async def _reply(lines: AsyncIterator[bytes], station: Station) -> Any:
    async for line in lines:
        with contextlib.suppress(ValueError):
            return json.loads(line)
    raise ClusterFailure(info("network-unchecked", "no answer", node=station.node.name))


def _blocked(attempts: Sequence[tuple[Station, _Path, str]]) -> list[Finding]:
    sources: dict[tuple[str, str, str, str], list[str]] = {}
    for source, path, outcome in attempts:
        if outcome != "open" and (outcome != "refused" or path.listens):
            key = (path.target.node.name, path.target.address, path.label, outcome)
            sources.setdefault(key, []).append(source.node.name)
    return [
        error(
            "network-blocked",
            f"{fold(names)} cannot reach {target} at {address} on {label}: {outcome.lower()}",
            "allow all TCP between the nodes on this network, as the engines pick ports at random",
            node=target,
        )
        for (target, address, label, outcome), names in sources.items()
    ]
