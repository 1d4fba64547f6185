"""Having a variant served for a while, and leaving the cluster as it was found."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from launcher.bench.names import Names
from launcher.bench.prospects import (
    Identity,
    Prospect,
    candidate_clusters,
    hardware,
    layout,
)
from launcher.config.cluster import Node
from launcher.errors import ClusterFailure, error
from launcher.node.record import FoundContainer
from launcher.operations.cluster.census import Census, take_census
from launcher.operations.cluster.containers import Handle
from launcher.operations.cluster.survey import survey_cluster
from launcher.operations.concurrency import first_of, uninterrupted
from launcher.operations.context import Context
from launcher.operations.events import Event, Step
from launcher.operations.running.chat import Rejected, post
from launcher.operations.running.logs import LogLine, LogQuery, logs
from launcher.operations.running.status import DeploymentStatus, describe
from launcher.operations.running.stop import stop
from launcher.operations.serving.request import Request, plan_on
from launcher.operations.serving.serve import serve
from launcher.planning.running.deployments import Deployment, no_such_deployment
from launcher.planning.running.redaction import redactor_for

T = TypeVar("T")

_WATCH_SECONDS = 5
_LOG_LINES = 2000


class Unhealthy(ClusterFailure):
    """The deployment no longer serves, and these findings say why."""


@dataclass(frozen=True)
class Hosted:
    """A deployment that has just given a token."""

    context: Context
    prospect: Prospect
    deployment: Deployment

    @property
    def nodes(self) -> Mapping[str, Node]:
        return self.prospect.survey.nodes

    @cached_property
    def containers(self) -> list[FoundContainer]:
        return [c for x in self.deployment.current.values() if x for c in x.containers]

    @property
    def front(self) -> FoundContainer:
        return next(c for c in self.containers if not (c.record.routed or c.record.rank))

    @property
    def engine_heads(self) -> list[FoundContainer]:
        return [c for c in self.containers if not c.record.is_router and not c.record.rank]

    @property
    def gpus(self) -> dict[str, list[int]]:
        by_node: dict[str, list[int]] = {}
        for record in (c.record for c in self.containers if c.record.gpus):
            by_node.setdefault(record.node, []).extend(record.gpus)
        return by_node

    @property
    def identity(self) -> Identity:
        survey, records = self.prospect.survey, [c.record for c in self.containers]
        return Identity(self.deployment.fingerprint, survey.cluster.name, hardware(records, survey))

    @property
    def layout(self) -> str:
        return layout(self.prospect.plan)

    @cached_property
    def redact(self) -> Callable[[str], str]:
        return redactor_for(self.containers)

    async def ask(
        self, container: FoundContainer, path: str, body: Mapping[str, Any] | None = None
    ) -> Any:
        lines: list[bytes] = []
        head = Handle.found(container, self.nodes)
        await post(self.context, head, path, body, lines.append, self.redact)
        try:
            return json.loads(b"\n".join(lines))
        except ValueError:
            fix = "check that the recipe serves an OpenAI-compatible API"
            message = f"the answer to {path} is not JSON"
            raise Rejected(error("request-failed", message, fix, node=head.node.name)) from None

    async def watching(self, work: Coroutine[Any, Any, T]) -> T:
        """Requests to a group with a dead rank hang, so the work ends with the deployment."""
        try:
            return await first_of(self._watch(), work)
        except ClusterFailure as failure:
            if not isinstance(failure, Unhealthy):
                await self.check()  # it may know the cause behind the symptom
            raise

    async def check(self) -> None:
        """Raises the diagnosis, unless every group gives a token."""
        status = await self._status()
        if status.state == "failed" and await self._all_run():
            # A dying engine stops answering before it exits, and only then is its log read.
            await asyncio.sleep(_WATCH_SECONDS)
            if not await self._all_run():
                status = await self._status()
        if status.state != "ready":
            fix = "wait, or see `launcher status`"
            waiting = error("not-ready", f"{status.name} is {status.state}", fix)
            raise Unhealthy(status.finding or waiting)

    async def _watch(self) -> Any:
        asked = time.monotonic()
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            if not await self._all_run():
                raise ClusterFailure(
                    error(
                        "deployment-changed",
                        f"{self.deployment.name} was restarted or replaced while it was measured",
                        "run the command again",
                    )
                )
            # Asking for a token is load too, so it is done only when the work is overdue.
            if time.monotonic() - asked > self.prospect.request.patience:
                await self.check()
                asked = time.monotonic()

    async def _status(self) -> DeploymentStatus:
        census, name = await self._census(), self.deployment.name
        if name not in census.deployments:
            raise Unhealthy(*census.problems.values() or [no_such_deployment(name)])
        patience = self.prospect.request.patience
        return await describe(self.context, census, census.deployments[name], patience)

    async def _all_run(self) -> bool:
        found = (await self._census()).deployments.values()
        runs = {(c.id, c.started_at) for each in found for c in each.containers if c.running}
        return all((c.id, c.started_at) in runs for c in self.containers)

    async def _census(self) -> Census:
        cluster, used = self.prospect.survey.cluster, {c.record.node for c in self.containers}
        nodes = tuple(node for node in cluster.nodes if node.name in used)
        part = cluster.model_copy(update={"nodes": nodes})
        return await take_census(self.context, part, self.deployment.name)


@contextlib.asynccontextmanager
async def hosting(
    context: Context, prospect: Prospect, keep_logs: Callable[[Sequence[LogLine]], None]
) -> AsyncIterator[Hosted]:
    """Borrows a running deployment, or serves one and stops it. A failed one's logs are kept."""
    if running := prospect.running:
        context.emit(Step(f"{running.name} runs this already: using it, and leaving it running"))
        hosted = Hosted(context, prospect, running)
        await hosted.check()
        yield hosted
        return
    request, cluster = prospect.request, prospect.survey.cluster
    name = request.intent.name

    def without_log_hint(event: Event) -> None:
        """The containers are about to go, and `launcher logs` would find nothing."""
        context.emit(Step(event.text) if isinstance(event, Step) else event)

    try:
        leftover = prospect.survey.deployments.get(name)
        if leftover and leftover.fingerprint != prospect.identity.fingerprint:
            await discard(context, name, cluster.name)
        await serve(replace(context, emit=without_log_hint), request)
        survey = await survey_cluster(
            context, cluster, request.intent.interest, prospect.survey.problems
        )
        served = Prospect(request, survey, plan_on(request, survey))
        yield Hosted(context, served, survey.deployment(name))
    except ClusterFailure:
        lines: list[LogLine] = []
        with contextlib.suppress(ClusterFailure):
            await logs(context, name, cluster.name, LogQuery(tail=_LOG_LINES), lines.append)
        keep_logs(lines)
        raise
    finally:
        await discard(context, name, cluster.name)


async def discard(context: Context, name: str, cluster: str) -> None:
    stopped = await uninterrupted(stop(context, name, cluster))
    for finding in stopped.findings if stopped.names else ():
        fix = f"{finding.fix} (`launcher stop {name}`)"
        context.emit(replace(finding, severity="warning", fix=fix))


async def clear_abandoned(context: Context, names: Names, requests: Sequence[Request]) -> None:
    """Stops what killed runs left under names that this run will not use."""
    clusters = {c.name: c for request in requests for c in candidate_clusters(context, request)}
    for census in await asyncio.gather(*(take_census(context, c) for c in clusters.values())):
        for name in filter(names.take_if_abandoned, census.deployments):
            context.emit(Step(f"stopping {name}, which an earlier run left behind"))
            await discard(context, name, census.cluster.name)
