"""Our end of the program that handles a model's files on a node, or on this machine."""

import asyncio
import contextlib
import itertools
import json
from collections.abc import AsyncIterator, Mapping
from typing import Any

from launcher.config.cluster import Node
from launcher.errors import ClusterFailure, Finding, error
from launcher.node import docker_errors
from launcher.node.command import Command
from launcher.node.scripts.courier.orders import LENGTHS
from launcher.operations.concurrency import in_background
from launcher.operations.context import Context
from launcher.transport.fleet import Stream

_HEARTBEAT_SECONDS = 10
_CLOSING_SECONDS = 10


class Fault(ClusterFailure):
    """An order failed. Callers act on the kinds that they expect, and let the rest be reported."""

    def __init__(self, node: str, kind: str, said: str) -> None:
        self.node, self.kind, self.said = node, kind, said
        super().__init__(self._finding())

    def _finding(self) -> Finding:
        if self.kind == "full":
            message = "the disk filled up while the model arrived"
            fix = "free some space there, and run this again: it goes on where it stopped"
            return error("no-disk-space", message, fix, node=self.node, evidence=[self.said])
        return error(
            "model-not-staged",
            "the model's files could not be read or written",
            "let the SSH user write there, or choose another hf_cache_dir or model path",
            node=self.node,
            evidence=[self.said],
        )


class Courier:
    def __init__(self, node: str, stream: Stream) -> None:
        self.node = node
        self.progress = 0  # bytes, since it was last told what to expect
        self._stream = stream
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._failure: ClusterFailure | None = None

    async def call(self, method: str, payload: bytes = b"", **arguments: Any) -> Any:
        if self._failure:
            raise self._failure
        number = next(self._numbers)
        answer = self._waiting[number] = asyncio.get_running_loop().create_future()
        text = json.dumps([number, method, arguments]).encode()
        try:
            await self._stream.write(LENGTHS.pack(len(text), len(payload)) + text + payload)
            result = await answer
        finally:
            del self._waiting[number]
        if isinstance(result, ClusterFailure):
            raise result
        return result

    async def listen(self) -> None:
        try:
            while True:
                text, payload = LENGTHS.unpack(await self._read(LENGTHS.size))
                self._take(json.loads(await self._read(text)), await self._read(payload))
        except ClusterFailure as failure:
            self._failure = failure
            for number in self._waiting:
                self._answer(number, failure)

    async def stay(self) -> None:
        """Without a sign of life it ends, in case this machine was cut off."""
        while True:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            await self.call("progress")

    def _take(self, message: Mapping[str, Any], payload: bytes) -> None:
        if "progress" in message:
            self.progress = message["progress"]
        elif "fault" in message:
            self._answer(message["id"], Fault(self.node, *message["fault"]))
        else:
            self._answer(message["id"], message.get("result", payload))

    def _answer(self, number: int, result: object) -> None:
        if (answer := self._waiting.get(number)) and not answer.done():
            answer.set_result(result)

    async def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (chunk := await self._stream.read(size - len(data))):
                raise self._ended((await self._stream.wait()).last_lines())
            data += chunk
        return bytes(data)

    def _ended(self, said: list[str]) -> ClusterFailure:
        if said and said[-1].startswith("mkdir:"):
            return Fault(self.node, "other", said[-1])
        doing = "run the image's python3, which copies the model"
        return ClusterFailure(docker_errors.explain(self.node, doing, said))


@contextlib.asynccontextmanager
async def open_courier(context: Context, node: Node, command: Command) -> AsyncIterator[Courier]:
    async with context.fleet.stream(node, command) as stream:
        courier = Courier(node.name, stream)
        async with in_background(courier.listen(), courier.stay()):
            try:
                yield courier
            finally:
                # It never answers this. The call fails once its container is gone.
                with contextlib.suppress(ClusterFailure, asyncio.TimeoutError):
                    await asyncio.wait_for(courier.call("close"), _CLOSING_SECONDS)
