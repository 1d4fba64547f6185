"""A conversation with a deployment. It goes through SSH, so the port need not be reachable."""

import asyncio
import contextlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from launcher.errors import ClusterFailure, error
from launcher.node import api
from launcher.operations.cluster.census import locate
from launcher.operations.cluster.containers import Handle
from launcher.operations.concurrency import in_background
from launcher.operations.context import Context
from launcher.operations.events import Step
from launcher.operations.running.status import TOKEN_SECONDS, describe
from launcher.planning.running.health import judge_pause
from launcher.planning.running.redaction import redactor_for


class Rejected(ClusterFailure):
    """The engine answered with an error."""


async def post(
    context: Context,
    head: Handle,
    path: str,
    body: Mapping[str, Any] | None,
    read_line: Callable[[bytes], None],
    redact: Callable[[str], str] = str,
) -> None:
    """One request to a group's API, whose response is handed over line by line."""
    command = api.request(head.name, head.record, path, body)
    async with context.fleet.stream(head.node, command) as stream:
        lines = stream.lines()
        http_status, said = await anext(lines, b""), []
        async for line in lines:
            if http_status == b"200":
                read_line(line)
            else:
                said.append(line.decode(errors="replace"))
        reply = await stream.wait()
    if http_status != b"200" or not reply.ok:
        raise Rejected(
            error(
                "request-failed",
                f"{head.record.deployment} did not answer the request",
                "act on its message, or see `launcher status`",
                node=head.node.name,
                evidence=[redact(line)[:600] for line in said or reply.last_lines(1)],
            )
        )


@dataclass
class Conversation:
    context: Context
    head: Handle
    redact: Callable[[str], str]
    settings: Mapping[str, Any]
    messages: list[dict[str, str]] = field(default_factory=list)

    async def say(self, prompt: str, show: Callable[[str], None]) -> str:
        self.messages.append({"role": "user", "content": prompt})
        try:
            answer = await self._stream("/v1/chat/completions", {"messages": self.messages}, show)
        except Rejected as rejection:
            if "template" not in " ".join(rejection.findings[0].evidence):
                raise
            # A base model has no chat template, but can still continue a text.
            answer = await self._stream("/v1/completions", {"prompt": prompt}, show)
        self.messages.append({"role": "assistant", "content": answer})
        return answer

    async def _stream(self, path: str, body: dict[str, Any], show: Callable[[str], None]) -> str:
        pieces: list[str] = []

        def read_event(line: bytes) -> None:
            with contextlib.suppress(ValueError):
                event = json.loads(line.removeprefix(b"data:"))
                if "error" in event:
                    raise Rejected(
                        error(
                            "request-failed",
                            f"{self.head.record.deployment} broke off its answer",
                            "see `launcher status`",
                            node=self.head.node.name,
                            evidence=[self.redact(json.dumps(event["error"]))],
                        )
                    )
                for choice in event.get("choices", ()):
                    delta = choice.get("delta") or {}
                    answer = choice.get("text") or delta.get("content") or ""
                    pieces.append(answer)
                    show(delta.get("reasoning") or delta.get("reasoning_content") or answer)

        async def remark_on_silence() -> None:
            await asyncio.sleep(TOKEN_SECONDS)
            if not pieces:
                hint = "`launcher status` tells a busy engine from a wedged one"
                self.context.emit(Step(f"no token in {TOKEN_SECONDS} s; still waiting", hint))

        request = {**body, **self.settings, "stream": True}
        async with in_background(remark_on_silence()):
            await post(self.context, self.head, path, request, read_event, self.redact)
        return "".join(pieces)


async def open_conversation(
    context: Context, name: str, cluster: str | None, settings: Mapping[str, Any]
) -> Conversation:
    census, deployment = await locate(context, name, cluster)
    # A request to a group with a dead rank would hang for minutes.
    if not (front := deployment.front) or not front.whole or judge_pause(front):
        found = await describe(context, census, deployment)
        waiting = error("not-ready", f"{name} is {found.state}", "wait, or see `launcher status`")
        raise ClusterFailure(found.finding or waiting)
    head = Handle.found(front.containers[0], census.nodes)
    return Conversation(context, head, redactor_for(deployment.containers), settings)
