"""Keeping a deployment serving, from what its own containers say."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from launcher.errors import ClusterFailure, Finding, error
from launcher.node import vitals
from launcher.node.record import ROUTER, Record, Slot
from launcher.operations.cluster import containers, routing
from launcher.operations.cluster.census import Census, absent, problems_of, search
from launcher.operations.cluster.containers import Handle
from launcher.operations.cluster.locking import Locked, deployment_lock
from launcher.operations.cluster.lookout import Lookout
from launcher.operations.context import Context
from launcher.operations.running.remains import save_logs
from launcher.operations.running.status import examine
from launcher.planning.running.deployments import Deployment, Launch
from launcher.planning.running.health import Verdict, judge_pause
from launcher.planning.running.recovery import History, Policy, was_dismantled
from launcher.transport.fanout import every

_ROUND_SECONDS = 1
_SEARCH_AGAIN_SECONDS = 5


@dataclass(frozen=True)
class Notice:
    """One line of a watcher's log. Its names are a released interface."""

    event: str
    message: str
    slot: Slot | None = None
    node: str | None = None
    reason: str | None = None
    logs: tuple[Path, ...] = ()

    @staticmethod
    def of(event: str, finding: Finding, slot: Slot | None = None) -> "Notice":
        return Notice(event, finding.message, slot, finding.node, finding.code)


Tell = Callable[[Notice], None]


async def watch(
    context: Context, name: str, cluster: str | None, policy: Policy, log_dir: Path, tell: Tell
) -> None:
    """Returns when the deployment has been stopped. Raises when it cannot be made to serve."""

    def tell_finding(event: object) -> None:
        if isinstance(event, Finding):
            tell(Notice.of("warning", event))

    context = replace(context, emit=tell_finding)
    census = await _find(context, name, cluster, tell)
    tell(Notice("watching", f"watching {name} on {census.cluster.name}"))
    async with Lookout(context, census.cluster, name) as lookout:
        watcher = _Watcher(context, name, policy, log_dir, tell, lookout)
        try:
            await watcher.run(census)
        finally:
            await watcher.end_checks()
    tell(Notice("stopped", f"{name} was stopped, so there is nothing left to watch"))


async def _find(context: Context, name: str, cluster: str | None, tell: Tell) -> Census:
    """A watcher that starts at boot may well be up before the nodes are."""
    told: list[Finding] = []
    while name not in (censuses := await search(context, name, cluster))[0].deployments:
        if not (problems := problems_of(censuses)):
            raise ClusterFailure(await absent(context, name, cluster))
        for problem in problems:
            if problem not in told:
                tell(Notice.of("waiting", problem))
        told = problems
        await asyncio.sleep(_SEARCH_AGAIN_SECONDS)
    return censuses[0]


@dataclass
class _Ward:
    """One launch of one group."""

    record: Record
    nodes: set[str]
    run: tuple[str, ...]  # when each rank started
    history: History
    check: "asyncio.Task[None] | None" = None
    next_check: float = 0

    def begin_run(self, run: tuple[str, ...]) -> None:
        if self.check:
            self.check.cancel()  # its verdict would be on the last run
        self.run, self.next_check = run, 0
        self.history.note_start(time.monotonic())


@dataclass
class _Watcher:
    context: Context
    name: str
    policy: Policy
    log_dir: Path
    tell: Tell
    lookout: Lookout
    wards: dict[Slot, _Ward] = field(default_factory=dict)
    waiting_for: set[tuple[str | None, str | None, Slot | None]] = field(default_factory=set)
    waits: list[Notice] = field(default_factory=list)  # this round's

    async def run(self, census: Census) -> None:
        while True:
            began = time.monotonic()
            if self._needs_hands(census) and await self._step_in(census):
                return
            self._announce_waits()
            self._raise_if_hopeless()
            await asyncio.sleep(_ROUND_SECONDS - min(time.monotonic() - began, _ROUND_SECONDS))
            census = await self.lookout.census(self._nodes())
            deployment = census.deployments.get(self.name)
            if not deployment or any(not x or not x.whole for x in deployment.current.values()):
                census = await self.lookout.census()  # it may have moved, or grown

    async def end_checks(self) -> None:
        checks = [ward.check for ward in self.wards.values() if ward.check]
        for check in checks:
            check.cancel()
        await asyncio.gather(*checks, return_exceptions=True)

    def _nodes(self) -> set[str]:
        return {node for ward in self.wards.values() for node in ward.nodes}

    def _needs_hands(self, census: Census) -> bool:
        for node in sorted(self._nodes() & census.problems.keys()):
            self.waits.append(Notice.of("waiting", census.problems[node]))
        deployment = census.deployments.get(self.name)
        if not deployment:
            return not self._nodes() <= census.problems.keys()
        self._follow(deployment, census)
        return bool(self._due(deployment, census))

    def _follow(self, deployment: Deployment, census: Census) -> None:
        """Takes over whatever a `serve` has started, and asks each whole group for a token."""
        for slot in self.wards.keys() - deployment.current.keys() if not census.problems else ():
            self.wards.pop(slot).begin_run(())
        for slot, launch in deployment.current.items():
            ward = self.wards.get(slot)
            if not launch or (ward and ward.nodes & census.problems.keys()):
                continue  # what is seen may only be an older launch of the one that is not
            run = tuple(found.started_at for found in launch.containers)
            if not ward or ward.record.launch != launch.record.launch:
                if ward:
                    ward.begin_run(())
                nodes = {member.node for member in launch.members}
                ward = _Ward(launch.record, nodes, run, History(self.policy, time.monotonic()))
                self.wards[slot] = ward
            if launch.whole and run != ward.run:
                ward.begin_run(run)
            if ward.check and ward.check.done():
                if not ward.check.cancelled():
                    ward.check.result()  # a bug in a check must not pass in silence
                ward.check = None
            if launch.whole and not ward.check and time.monotonic() >= ward.next_check:
                ward.check = asyncio.create_task(self._check(ward, launch, deployment, census))

    async def _check(
        self, ward: _Ward, launch: Launch, deployment: Deployment, census: Census
    ) -> None:
        history, slot, front = ward.history, launch.record.slot, deployment.front
        verdict = await examine(self.context, launch, census.nodes, {}, self.policy.token_timeout)
        behind = [self.wards.get(each) for each in launch.record.upstreams]
        if verdict.state != "ready" and not all(map(_serves, behind)):
            # A router is not to blame for the groups behind it.
            verdict, history.started = Verdict("unknown"), time.monotonic()
        if verdict.state == "ready" and not history.serving_since:
            if front and front.whole and launch.record.routed:
                router = Handle.found(front.containers[0], census.nodes)
                await routing.enlist(self.context, router, [launch.record])
            event = "recovered" if history.restarts else "ready"
            self.tell(Notice(event, f"{_title(slot)} gives tokens", slot, launch.record.node))
        history.note(verdict, time.monotonic())
        ward.next_check = time.monotonic() + self._rest_after(verdict, launch)

    def _rest_after(self, verdict: Verdict, launch: Launch) -> float:
        """A pause shows at once, but may be brief: it gets as long as two checks that time out."""
        if judge_pause(launch):
            return 2 * self.policy.token_timeout
        return self.policy.check_every if verdict.state == "ready" else 1

    def _due(self, deployment: Deployment, census: Census) -> list[Launch]:
        """The groups to restart now."""
        if was_dismantled(deployment, census.problems):
            message = f"part of {self.name} was removed, so nothing is restarted until it is served"
            self.waits.append(Notice("waiting", message, reason="rank-missing"))
            return []
        due = []
        for slot, launch in deployment.current.items():
            ward = self.wards.get(slot)
            if not launch or not ward or ward.nodes & census.problems.keys():
                continue
            history = ward.history
            if (launch.whole and not history.fault) or history.given_up:
                continue
            if unlisted := [member.node for member in launch.members if member.state == "unknown"]:
                message = f"cluster.toml does not list {unlisted[0]}"
                self.waits.append(Notice("waiting", message, slot, unlisted[0], "node-unlisted"))
            elif history.exhausted or time.monotonic() >= history.started + history.pause:
                due.append(launch)
            else:
                message = f"{_title(slot)} is down again; restarts are now {history.pause} s apart"
                self.waits.append(Notice("waiting", message, slot, reason="backing-off"))
        return due

    async def _step_in(self, seen: Census) -> bool:
        """Returns whether the deployment is gone. The lock is not held while a model loads."""
        nodes = [seen.nodes[n] for n in self._nodes() - seen.problems.keys() if n in seen.nodes]
        try:
            async with deployment_lock(self.context, nodes, self.name, "watch"):
                census = await self.lookout.census()  # a `serve` may have only just let go
                if not (deployment := census.deployments.get(self.name)):
                    return not self._nodes() <= census.problems.keys()
                self._follow(deployment, census)
                due = self._due(deployment, census)
                await asyncio.gather(*(self._restart(launch, census) for launch in due))
        except Locked as refusal:
            self.waits.append(Notice.of("waiting", refusal.findings[0]))
        return False

    async def _restart(self, launch: Launch, census: Census) -> None:
        slot, nodes = launch.record.slot, census.nodes
        ward = self.wards[slot]
        history, handles = ward.history, [Handle.found(c, nodes) for c in launch.containers]
        try:
            if await self._is_being_stopped(handles):
                message = f"somebody is stopping {_title(slot)}"
                self.waits.append(Notice("waiting", message, slot, reason="being-stopped"))
                return
            fault, logs = await asyncio.gather(
                self._fault(launch, census), save_logs(self.context, launch, nodes, self.log_dir)
            )
        except ClusterFailure as failure:
            self.waits.append(Notice.of("waiting", failure.findings[0], slot))
            return
        self.tell(replace(Notice.of("failed", fault, slot), logs=logs))
        if history.exhausted:
            history.given_up = True
            message = f"{_title(slot)} failed again after {history.restarts} restarts in a row"
            self.tell(Notice("gave-up", message, slot, fault.node, "crash-loop"))
            return
        history.restarts += 1
        ward.begin_run(())
        try:
            await every(handles, self._kill)
            await containers.restart(self.context, launch.containers, nodes)
        except ClusterFailure as failure:
            self.tell(Notice.of("restart-failed", failure.findings[0], slot))
        else:
            message = f"restart {history.restarts} of at most {self.policy.max_restarts} in a row"
            self.tell(Notice("restarted", message, slot, launch.record.node))

    async def _is_being_stopped(self, handles: list[Handle]) -> bool:
        """`stop` takes no lock, and its containers exit before they are removed."""
        replies = await every(
            handles, lambda h: self.context.fleet.run(h.node, vitals.recent_signals(h.name))
        )
        return any(map(vitals.is_being_stopped, replies))

    async def _kill(self, handle: Handle) -> None:
        await self.context.fleet.run(handle.node, vitals.kill(handle.name))

    async def _fault(self, launch: Launch, census: Census) -> Finding:
        fault = self.wards[launch.record.slot].history.fault
        if not launch.whole:
            fault = (await examine(self.context, launch, census.nodes, {})).finding
        assert fault
        return fault

    def _announce_waits(self) -> None:
        """Each once, for as long as it lasts."""
        waits = {(wait.reason, wait.node, wait.slot): wait for wait in self.waits}
        for cause, wait in waits.items():
            if cause not in self.waiting_for:
                self.tell(wait)
        self.waiting_for, self.waits = set(waits), []

    def _raise_if_hopeless(self) -> None:
        hopeful = {role for (role, _), ward in self.wards.items() if not ward.history.given_up}
        if any(role not in hopeful for role, _ in self.wards):
            raise ClusterFailure(
                error(
                    "crash-loop",
                    f"{self.name} fails again after every restart",
                    f"read the logs in {self.log_dir}, mend the cause, and serve it again",
                )
            )


def _serves(ward: _Ward | None) -> bool:
    return bool(ward and ward.history.serving_since and not ward.history.strikes)


def _title(slot: Slot) -> str:
    return "the router" if slot == ROUTER else str(slot)
