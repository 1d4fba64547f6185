"""The places that hold a model's files during one copy, each with its courier."""

import asyncio
import contextlib
import posixpath
import secrets
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from launcher.config.cluster import Node
from launcher.node import paths, staging
from launcher.node.command import Command
from launcher.operations.context import Context
from launcher.operations.staging import hub
from launcher.operations.staging.courier import Courier, open_courier
from launcher.planning.cluster.survey import Survey
from launcher.planning.layout import runtime
from launcher.planning.recipe.intent import Intent
from launcher.planning.staging.models import snapshot_path
from launcher.transport.fanout import every

_THIS_MACHINE = Node(name="this machine", ssh_ip="local")


@dataclass
class Depots:
    context: Context
    intent: Intent
    survey: Survey
    file: str | None  # where the model is a single file, its name
    _operator: Courier | None = None
    _stacks: list[contextlib.AsyncExitStack] = field(default_factory=list)
    _marker: str = field(default_factory=lambda: f".launcher-copy-{secrets.token_hex(8)}")

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            await asyncio.gather(*(stack.aclose() for stack in self._stacks))

    async def operator(self) -> Courier:
        if not self._operator:
            command = Command(staging.courier_program(sys.executable), timeout=None)
            self._operator = await self._start(_THIS_MACHINE, command)
        return self._operator

    async def on_nodes(self, images: Mapping[str, str], *, receive: bool) -> list[Courier]:
        """`images` names each node's. Of nodes that share a disk, one stands for all."""

        async def start(name: str) -> Courier | None:
            facts, node = self.survey.facts[name], self.survey.nodes[name]
            basic = runtime.basic_runtime(facts)
            if self.intent.model_source == "hub":
                source, mounts = facts.cache.hub, runtime.hub_mounts(facts)
            else:
                source = self._root(name)
                mounts = runtime.path_mounts(source, facts, read_only=not receive)
            options = (*basic.options, *mounts, "--env", f"HOME={paths.HOME}")
            command = staging.courier(images[name], options, (*basic.folders, source))
            courier = await self._start(node, command)
            marker = f"{self._root(name)}/{self._marker}"
            return courier if not receive or await courier.call("claim", marker=marker) else None

        return [courier for courier in await every(images, start) if courier]

    async def select(self, couriers: Sequence[Courier], commit: str | None) -> None:
        async def point(courier: Courier) -> None:
            root = self._root(None if courier is self._operator else courier.node)
            folder = snapshot_path(self.intent.model or "", commit, root) if commit else root
            await courier.call("select", folder=folder, in_cache=bool(commit))

        await every(couriers, point)

    async def admit_to_hub(self, courier: Courier) -> Courier:
        """Only a courier that is to ask the hub is given the token."""
        env = None if courier is self._operator else self.survey.nodes[courier.node].env
        await courier.call("configure", env=hub.hub_settings(self.intent, env))
        return courier

    def _root(self, node: str | None) -> str:
        """The hub cache or the model's folder, as a node's courier sees it, or this machine's."""
        if self.intent.model_source == "hub":
            return paths.HF_HUB_CACHE if node else hub.operator_cache()
        model = self.intent.model or ""
        path = self.survey.facts[node].resolve(model) if node else str(Path(model).expanduser())
        return posixpath.dirname(path) if self.file else path

    async def _start(self, node: Node, command: Command) -> Courier:
        self._stacks.append(stack := contextlib.AsyncExitStack())
        return await stack.enter_async_context(open_courier(self.context, node, command))
