"""Every port of a deployment is given out here."""

from collections.abc import Sequence
from dataclasses import dataclass

from launcher.errors import ClusterFailure, error
from launcher.node.record import Slot
from launcher.planning.cluster.survey import Survey
from launcher.planning.recipe.intent import Intent

_BEHIND_ROUTER = 100  # replicas start this far above the usual port


@dataclass(frozen=True)
class Demand:
    slot: Slot
    routed: bool
    api_nodes: Sequence[str]
    nodes: Sequence[str]
    private: int  # how many consecutive ports, on each of the nodes


@dataclass(frozen=True)
class Ports:
    api: int
    private: range


def assign_ports(demands: Sequence[Demand], intent: Intent, survey: Survey) -> dict[Slot, Ports]:
    """Groups keep the ports that they had, so that an unchanged plan is unchanged."""
    book = _Book(intent.name, survey)
    deployment = survey.deployment(intent.name)
    api: dict[Slot, int | None] = {}
    private: dict[Slot, int | None] = {}

    for demand in sorted(demands, key=lambda demand: demand.routed):
        last = deployment.latest.get(demand.slot)
        holder = last if demand.routed else deployment.front
        if intent.port and not demand.routed:
            api[demand.slot] = book.take(demand.api_nodes, intent.port, 1)
        elif holder and holder.record.routed == demand.routed:
            api[demand.slot] = book.take_if_free(demand.api_nodes, holder.record.port, 1)
        if last:
            private[demand.slot] = book.take_if_free(
                demand.nodes, last.record.init_port, demand.private
            )

    assigned = {}
    for demand in demands:
        usual = intent.engine.usual_port + _BEHIND_ROUTER * demand.routed
        port = api.get(demand.slot) or book.take_next(demand.api_nodes, usual, 1)
        first = private.get(demand.slot) or book.take_next(
            demand.nodes, survey.init_port, demand.private
        )
        assigned[demand.slot] = Ports(port, range(first, first + demand.private))
    return assigned


def port_holders(survey: Survey, node: str, deployment: str) -> dict[int, str]:
    """Who has each port. The deployment's own containers give theirs up when replaced."""
    holders = dict.fromkeys(survey.facts[node].listening, "another program")
    records = survey.facts[node].running
    for record in records:
        for port in record.ports:
            holders.pop(port, None)
    for record in records:
        if record.deployment != deployment:
            holders |= dict.fromkeys(record.ports, f"the deployment {record.deployment}")
    return holders


class _Book:
    def __init__(self, deployment: str, survey: Survey) -> None:
        self._deployment, self._survey = deployment, survey
        self._holders: dict[str, dict[int, str]] = {}

    def holders(self, node: str) -> dict[int, str]:
        if node not in self._holders:
            self._holders[node] = port_holders(self._survey, node, self._deployment)
        return self._holders[node]

    def take(self, nodes: Sequence[str], first: int, count: int) -> int:
        for node in nodes:
            self.holders(node).update(dict.fromkeys(range(first, first + count), self._deployment))
        return first

    def take_if_free(self, nodes: Sequence[str], first: int, count: int) -> int | None:
        ports = range(first, first + count)
        free = all(port not in self.holders(node) for node in nodes for port in ports)
        return self.take(nodes, first, count) if free else None

    def take_next(self, nodes: Sequence[str], start: int, count: int) -> int:
        for first in range(start, 65537 - count):
            if self.take_if_free(nodes, first, count):
                return first
        raise ClusterFailure(
            error(
                "no-free-port",
                f"there are no {count} free ports in a row from {start} up",
                "lower init_port in cluster.toml",
                node=nodes[0],
            )
        )
