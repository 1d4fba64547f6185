"""Running commands that end by themselves once their stdin does."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from launcher.config.cluster import Node
from launcher.node.command import Command, Reply
from launcher.operations.concurrency import in_background, uninterrupted
from launcher.operations.context import Context
from launcher.transport.fleet import Stream

_END_SECONDS = 10


@dataclass
class Trials:
    context: Context
    exits: contextlib.AsyncExitStack
    streams: list[Stream] = field(default_factory=list)

    async def start(self, node: Node, command: Command) -> Stream:
        # Untethered, as a Docker client killed halfway would leave its container unstarted.
        starting = self.context.fleet.stream(node, command, tethered=False)
        self.streams.append(stream := await self.exits.enter_async_context(starting))
        return stream

    async def end(self) -> None:
        for stream in self.streams:
            stream.close_stdin()
        async with in_background(*(stream.wait() for stream in self.streams)) as waits:
            if waits:
                await asyncio.wait(waits, timeout=_END_SECONDS)


@contextlib.asynccontextmanager
async def running_trials(context: Context) -> AsyncIterator[Trials]:
    """Leaving the context, in whichever way, ends the trials and waits until they are gone."""
    async with contextlib.AsyncExitStack() as exits:
        trials = Trials(context, exits)
        try:
            yield trials
        finally:
            await uninterrupted(trials.end())


async def run_trial(context: Context, node: Node, command: Command) -> Reply:
    async with running_trials(context) as trials:
        return await (await trials.start(node, command)).wait()
