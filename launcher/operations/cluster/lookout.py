"""One census after another, in which a node that does not answer holds up no other."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass, field

from launcher.config.cluster import Cluster, Node
from launcher.errors import ClusterFailure, Finding, error
from launcher.node.record import FoundContainer
from launcher.operations.cluster.census import Census, list_containers
from launcher.operations.cluster.survey import other_cluster_of
from launcher.operations.context import Context
from launcher.planning.running.deployments import gather_deployments


@dataclass
class Lookout:
    context: Context
    cluster: Cluster
    name: str | None
    _patience: float = 3  # seconds; it grows to suit a node that is slow, but answers
    # Nodes that failed to answer are asked in the background, and not waited for until they do.
    _problems: dict[str, Finding] = field(default_factory=dict)
    _retries: dict[str, "asyncio.Task[list[FoundContainer] | Finding]"] = field(
        default_factory=dict
    )

    async def census(self, only: Collection[str] | None = None) -> Census:
        """Every answer in it was asked for after this call began."""
        nodes = [node for node in self.cluster.nodes if only is None or node.name in only]
        for node in nodes:
            self._review(node)
        asked = {n: asyncio.create_task(self._ask(n)) for n in self._answering(nodes)}
        self._retries |= asked
        if asked:
            await asyncio.wait(asked.values(), timeout=self._patience)
        containers: list[FoundContainer] = []
        for name, task in asked.items():
            answer = task.result() if task.done() else _late(name)
            if isinstance(answer, Finding):
                self._problems[name] = answer
            else:
                containers += answer
                del self._retries[name]
        problems = {n.name: self._problems[n.name] for n in nodes if n.name in self._problems}
        answered = asked.keys() - problems.keys()
        return Census(self.cluster, gather_deployments(containers, answered, problems), problems)

    def _answering(self, nodes: list[Node]) -> list[str]:
        return [node.name for node in nodes if node.name not in self._problems]

    def _review(self, node: Node) -> None:
        retry = self._retries.get(node.name)
        if not (retry and retry.done()):
            return
        if isinstance(answer := retry.result(), Finding):
            self._problems[node.name] = answer
            self._retries[node.name] = asyncio.create_task(self._ask(node.name))
        else:
            del self._problems[node.name], self._retries[node.name]

    async def _ask(self, name: str) -> list[FoundContainer] | Finding:
        node = next(node for node in self.cluster.nodes if node.name == name)
        began = time.monotonic()
        try:
            found = await list_containers(self.context, node, self.name)
        except ClusterFailure as failure:
            return failure.findings[0]
        # Back to 3 s by degrees, so that one slow answer does not slow every later census.
        self._patience = max(3, self._patience * 0.9, min(2 * (time.monotonic() - began), 20))
        file = self.context.inventory.file
        return [c for c in found if not other_cluster_of(c, node, self.cluster, file)]


@contextlib.asynccontextmanager
async def looking_out(
    context: Context, cluster: Cluster, name: str | None
) -> AsyncIterator[Lookout]:
    lookout = Lookout(context, cluster, name)
    try:
        yield lookout
    finally:
        for task in lookout._retries.values():
            task.cancel()
        await asyncio.gather(*lookout._retries.values(), return_exceptions=True)


def _late(node: str) -> Finding:
    return error("node-slow", "the node has stopped answering", "check it and its link", node=node)
