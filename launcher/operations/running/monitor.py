"""Each group's state, GPU load and throughput, again and again."""

import asyncio
import contextlib
import json
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NoReturn

from launcher.errors import ClusterFailure, Finding
from launcher.node import api, vitals
from launcher.node.command import Command, Reply
from launcher.node.record import Slot
from launcher.operations.cluster.census import Census, locate, problems_of
from launcher.operations.cluster.lookout import Lookout
from launcher.operations.context import Context
from launcher.operations.running.status import examine
from launcher.planning.running.deployments import Deployment, Launch
from launcher.planning.running.health import (
    State,
    Verdict,
    judge_absences,
    judge_deployment,
    judge_slots,
)
from launcher.planning.running.throughput import Sample, Throughput, throughput

_CHECK_SECONDS = 30  # between tokens, each of which shows in the figures as a request
_ANSWER_SECONDS = 5


@dataclass(frozen=True)
class GroupVitals:
    slot: Slot
    nodes: list[str]
    state: State
    gpus: list[vitals.GpuLoad]
    throughput: Throughput


@dataclass(frozen=True)
class DeploymentVitals:
    name: str
    cluster: str
    verdict: Verdict
    groups: list[GroupVitals]


Show = Callable[[list[DeploymentVitals], list[Finding]], None]


async def monitor(
    context: Context,
    name: str | None,
    cluster: str | None,
    interval: float,
    timeout: float,
    show: Show,
) -> NoReturn:
    clusters = context.inventory.file.named_or_all(cluster)
    if name:
        census, _ = await locate(context, name, cluster)
        clusters = (census.cluster,)
    async with contextlib.AsyncExitStack() as stack:
        lookouts = [await stack.enter_async_context(Lookout(context, c, name)) for c in clusters]
        meter = _Meter(context, timeout)
        stack.callback(meter.keep_only, set())
        while True:
            began = time.monotonic()
            censuses = await asyncio.gather(*(lookout.census() for lookout in lookouts))
            found = [(census, each) for census in censuses for each in census.deployments.values()]
            meter.keep_only({_run(launch) for _, each in found for launch in each.launches})
            show(
                await asyncio.gather(*(meter.read(*pair) for pair in found)), problems_of(censuses)
            )
            await asyncio.sleep(max(began + interval - time.monotonic(), 0.1))


@dataclass
class _Gauge:
    """What is remembered of one run of one group."""

    verdict: Verdict | None = None
    check: "asyncio.Task[None] | None" = None
    sample: Sample | None = None


@dataclass
class _Meter:
    context: Context
    timeout: float
    gauges: dict[object, _Gauge] = field(default_factory=dict)

    def keep_only(self, runs: set[object]) -> None:
        for run in self.gauges.keys() - runs:
            if check := self.gauges.pop(run).check:
                check.cancel()

    async def read(self, census: Census, deployment: Deployment) -> DeploymentVitals:
        launches = {slot: launch for slot, launch in deployment.current.items() if launch}
        nodes = list({c.record.node for c in deployment.containers if c.record.gpus})
        replies, rates, judged = await asyncio.gather(
            asyncio.gather(*(self._ask(census, node, vitals.gpu_loads()) for node in nodes)),
            asyncio.gather(*(self._throughput(census, each) for each in launches.values())),
            asyncio.gather(*(self._verdict(census, each) for each in launches.values())),
        )
        loads = dict(zip(nodes, map(vitals.read_gpu_loads, replies), strict=True))
        measured = dict(zip(launches, rates, strict=True))
        alone = dict(zip(launches.values(), judged, strict=True))
        verdicts = judge_slots(deployment, alone, census.problems)
        groups = [
            GroupVitals(
                slot,
                [member.node for member in launch.members] if launch else [],
                verdicts[slot].state,
                _own_gpus(launch, loads) if launch else [],
                measured.get(slot, Throughput()),
            )
            for slot, launch in deployment.current.items()
        ]
        return DeploymentVitals(
            deployment.name, census.cluster.name, judge_deployment(verdicts), groups
        )

    async def _verdict(self, census: Census, launch: Launch) -> Verdict:
        """Tokens are asked for in the background, so that a wedged group freezes no figures."""
        gauge = self.gauges.setdefault(_run(launch), _Gauge())

        async def check() -> None:
            while True:
                gauge.verdict = await examine(
                    self.context, launch, census.nodes, census.problems, self.timeout
                )
                settled = gauge.verdict.state == "ready" or not launch.whole
                await asyncio.sleep(_CHECK_SECONDS if settled else 2)

        gauge.check = gauge.check or asyncio.create_task(check())
        for _ in range(20):
            if not gauge.verdict:
                await asyncio.sleep(0.1)
        return gauge.verdict or judge_absences(launch, census.problems) or Verdict("unknown")

    async def _throughput(self, census: Census, launch: Launch) -> Throughput:
        head = launch.head.container
        if not (head and head.running) or launch.record.is_router:
            return Throughput()
        reply = await self._ask(census, head.record.node, api.metrics(head.name, head.record))
        try:
            sample = Sample(time.monotonic(), json.loads(reply.stdout))
        except ValueError:
            return Throughput()
        gauge = self.gauges.setdefault(_run(launch), _Gauge())
        earlier, gauge.sample = gauge.sample, sample
        return throughput(earlier, sample)

    async def _ask(self, census: Census, node: str, command: Command) -> Reply:
        async def ask() -> Reply:
            async with self.context.fleet.stream(census.nodes[node], command) as stream:
                return await stream.wait()

        try:
            return await asyncio.wait_for(ask(), _ANSWER_SECONDS)
        except (ClusterFailure, asyncio.TimeoutError):
            return Reply(1, b"", b"")


def _run(launch: Launch) -> object:
    """Changes whenever a rank starts, exits, pauses or goes out of sight."""
    return tuple((c.id, c.started_at, c.running, c.paused) for c in launch.containers)


def _own_gpus(
    launch: Launch, loads: Mapping[str, Mapping[int, vitals.GpuLoad]]
) -> list[vitals.GpuLoad]:
    records = [found.record for found in launch.containers]
    return [loads[r.node][gpu] for r in records for gpu in r.gpus if gpu in loads[r.node]]
