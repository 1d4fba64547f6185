"""Copying an image between nodes. Each that has it serves the next, so the holders multiply."""

import asyncio
import contextlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

from launcher.errors import ClusterFailure
from launcher.node import docker_errors, staging
from launcher.node.command import Reply
from launcher.node.facts import Image
from launcher.operations.concurrency import first_of, in_background
from launcher.operations.context import Context
from launcher.operations.staging.meter import metered
from launcher.operations.staging.relay import relay_notice
from launcher.planning.cluster.network import choose_network
from launcher.planning.cluster.survey import Survey
from launcher.planning.hostlist import fold
from launcher.planning.staging.images import fan_out
from launcher.transport.fanout import every

_LAST_WORDS_SECONDS = 3


async def copy_image(
    context: Context,
    survey: Survey,
    name: str,
    image: Image,
    holders: Sequence[str],
    targets: Sequence[str],
) -> None:
    copy, holders, waiting = _ImageCopy(context, survey, name), list(holders), list(targets)
    subject = f"copying {name} to {fold(targets)}"
    async with metered(
        context, subject, image.size, lambda: sum(copy.sent.values()) // len(targets)
    ):
        while waiting:
            width = min(map(copy.width, holders))
            served, waiting = waiting[: width * len(holders)], waiting[width * len(holders) :]
            batches = [(holder, served[i :: len(holders)]) for i, holder in enumerate(holders)]
            await every(batches[: len(served)], lambda batch: copy.send(*batch))
            holders += served


@dataclass
class _ImageCopy:
    context: Context
    survey: Survey
    name: str
    sent: dict[str, int] = field(default_factory=dict)  # bytes, by target

    def width(self, holder: str) -> int:
        interfaces = self.survey.facts[holder].interfaces
        return fan_out(max((interface.megabits or 0 for interface in interfaces), default=0))

    async def send(self, source: str, targets: Sequence[str]) -> None:
        refused = await self._directly(source, targets)
        for target, reason in refused.items():
            self.context.emit(relay_notice(source, target, reason))
        if refused:
            await self._relay(source, list(refused))

    async def _directly(self, source: str, targets: Sequence[str]) -> dict[str, str]:
        """Returns why it did not work, for each target where it did not."""
        fleet, nodes = self.context.fleet, self.survey.nodes
        ends = [nodes[name] for name in (source, *targets)]
        address = choose_network(ends, self.survey, loopback=False).links[source].address
        tickets = {target: secrets.token_hex(32) for target in targets}
        command = staging.send_image(self.name, address, list(tickets.values()))
        async with fleet.stream(nodes[source], command) as sender:
            lines = sender.lines()
            if not (port := await anext(lines, b"")).isdigit():
                return dict.fromkeys(targets, " ".join((await sender.wait()).last_lines(1)))

            dropped = {ticket: asyncio.Event() for ticket in tickets.values()}

            async def count() -> None:
                async for line in lines:
                    if event := dropped.get(line.decode()):
                        event.set()
                    else:
                        self.sent |= dict.fromkeys(targets, int(line))

            async def given_up(target: str) -> Reply:
                """Behind a cut link it would wait for ever. Otherwise it has its own account."""
                await dropped[tickets[target]].wait()
                await asyncio.sleep(_LAST_WORDS_SECONDS)
                return Reply(1, b"", b"the connection stalled")

            async def receive(target: str) -> Reply:
                receiver = staging.receive_image(address, int(port), tickets[target])
                return await first_of(fleet.run(nodes[target], receiver), given_up(target))

            async with in_background(count()):
                replies = dict(zip(targets, await every(targets, receive), strict=True))
            if all(reply.ok for reply in replies.values()):
                await sender.wait()
        failed = {target: reply for target, reply in replies.items() if not reply.ok}
        causes = (
            docker_errors.failure(target, "load an image", reply)
            for target, reply in failed.items()
        )
        if known := [cause for cause in causes if cause.code != "docker-failed"]:
            raise ClusterFailure(*known)
        return {target: " ".join(reply.last_lines(1)) for target, reply in failed.items()}

    async def _relay(self, source: str, targets: Sequence[str]) -> None:
        fleet, nodes, sent = self.context.fleet, self.survey.nodes, 0
        async with contextlib.AsyncExitStack() as streams:
            enter = streams.enter_async_context
            archive = await enter(fleet.stream(nodes[source], staging.save(self.name)))
            loads = [
                await enter(fleet.stream(nodes[target], staging.load(), tethered=False))
                for target in targets
            ]
            while chunk := await archive.read(2**18):
                for load in loads:
                    await load.write(chunk)
                sent += len(chunk)
                self.sent |= dict.fromkeys(targets, sent)
            for load in loads:
                load.close_stdin()
            for node, stream in zip([source, *targets], [archive, *loads], strict=True):
                if not (reply := await stream.wait()).ok:
                    raise ClusterFailure(docker_errors.failure(node, f"copy {self.name}", reply))
