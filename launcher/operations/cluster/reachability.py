"""Whether the nodes of a group can open connections to each other."""

import contextlib
import json
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from launcher.config.cluster import Node
from launcher.errors import ClusterFailure, Finding, error, info
from launcher.node.command import Command
from launcher.node.scripts import python
from launcher.operations.cluster.trials import running_trials
from launcher.operations.context import Context
from launcher.planning.hostlist import fold
from launcher.transport.fanout import each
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


@dataclass(frozen=True)
class _Listener:
    station: Station
    stream: Stream
    lines: AsyncIterator[bytes]
    high_port: int
    meeting_port_open: bool


async def check_reachability(
    context: Context,
    stations: Sequence[Station],
    meeting_port: int,
    *,
    hold_port: bool,
    high_ports: bool = True,
) -> list[Finding]:
    """The first station is the head. `hold_port` listens on the meeting port in its stead."""
    head = stations[0]

    async def listen(station: Station) -> _Listener:
        mode = "hold" if hold_port else "observe"
        port = meeting_port if station is head else 0
        command = station.run((*python("reach.py"), station.address, str(port), mode))
        stream = await trials.start(station.node, command)
        lines = stream.lines()
        return _Listener(station, stream, lines, *await _reply(lines))

    async def try_paths(index: int) -> list[tuple[Station, _Path, str]]:
        own, first = listeners[index], listeners[0]
        paths = [
            _Path(listeners[peer].station, listeners[peer].high_port, "high ports", listens=True)
            for peer in (_peers(index, len(listeners)) if high_ports else ())
        ]
        if index and first.station is head:
            paths.append(_Path(head, meeting_port, f"port {meeting_port}", first.meeting_port_open))
        targets = json.dumps([[path.target.address, path.port] for path in paths])
        await own.stream.write(targets.encode() + b"\n")
        return [(own.station, *pair) for pair in zip(paths, await _reply(own.lines), strict=True)]

    async with running_trials(context) as trials:
        listeners = [x for x in await each(stations, listen) if isinstance(x, _Listener)]
        results = await each(range(len(listeners)), try_paths)
    attempts = [attempt for tried in results if isinstance(tried, list) for attempt in tried]
    # A listener that went away refuses connections, which says nothing about the network.
    answered = [x for x, tried in zip(listeners, results, strict=True) if isinstance(tried, list)]
    heard = {listener.station.node.name for listener in answered if len(answered) > 1}
    findings = _blocked([attempt for attempt in attempts if attempt[1].target.node.name in heard])
    if untested := [station.node.name for station in stations if station.node.name not in heard]:
        message = f"connections to and from {fold(untested)} could not be tested"
        fix = "this takes python3 there, or the image of a recipe: `launcher doctor RECIPE`"
        findings.append(info("network-unchecked", message, fix))
    return findings


def _peers(index: int, count: int) -> list[int]:
    """A large group tests the head against all, and each node against the next."""
    everyone = index == 0 or count <= _ALL_PAIRS_UP_TO
    return sorted(set(range(count) if everyone else (0, (index + 1) % count)) - {index})


async def _reply(lines: AsyncIterator[bytes]) -> Any:
    async for line in lines:
        with contextlib.suppress(ValueError):
            if isinstance(reply := json.loads(line), list):
                return reply
    raise ClusterFailure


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
