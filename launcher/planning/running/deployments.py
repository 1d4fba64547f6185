"""What runs on a cluster, pieced together from the labels of its containers."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from launcher.config.model_id import deployment_name
from launcher.config.places import RECIPE_FILE
from launcher.config.validation import nearest
from launcher.errors import Finding, error
from launcher.node.record import ROUTER, FoundContainer, Record, Slot

ContainerState = Literal["running", "exited", "missing", "unknown"]

_ROLE_ORDER = ("engine", "prefill", "decode", "router")


@dataclass(frozen=True)
class Member:
    node: str
    rank: int
    state: ContainerState
    container: FoundContainer | None = None


@dataclass(frozen=True, eq=False)
class Launch:
    """One start of one group."""

    record: Record
    members: tuple[Member, ...]

    @property
    def containers(self) -> list[FoundContainer]:
        return [member.container for member in self.members if member.container]

    @property
    def alive(self) -> bool:
        return any(member.state == "running" for member in self.members)

    @property
    def whole(self) -> bool:
        return all(member.state == "running" for member in self.members)

    @property
    def head(self) -> Member:
        return self.members[0]


@dataclass(frozen=True)
class Deployment:
    """Launches may overlap: a failed one keeps its logs beside the one that was brought back."""

    name: str
    launches: tuple[Launch, ...] = ()

    @property
    def containers(self) -> list[FoundContainer]:
        return [container for launch in self.launches for container in launch.containers]

    @property
    def alive(self) -> bool:
        return any(launch.alive for launch in self.launches)

    @cached_property
    def latest(self) -> Mapping[Slot, Launch]:
        return _best_by_slot(self.launches)

    @cached_property
    def front(self) -> Launch | None:
        """The launch that answers at the deployment's URL."""
        return max((x for x in self.launches if not x.record.routed), key=_standing, default=None)

    @cached_property
    def current(self) -> Mapping[Slot, Launch | None]:
        """The groups that make up the deployment now, the router last. None where one is gone."""
        routed = _best_by_slot(launch for launch in self.launches if launch.record.routed)
        if self.front is None:
            return {**routed, ROUTER: None}
        behind = {slot: routed.get(slot) for slot in self.front.record.upstreams}
        return {**behind, self.front.record.slot: self.front}

    @property
    def fingerprint(self) -> str:
        parts = [launch.record.fingerprint for launch in self.current.values() if launch]
        return combined_fingerprint(parts)


def combined_fingerprint(of_groups: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(of_groups).encode()).hexdigest()


def gather_deployments(
    containers: Iterable[FoundContainer], answered: Collection[str], silent: Collection[str]
) -> dict[str, Deployment]:
    """`answered` and `silent` are the nodes that did and did not list their containers."""
    by_launch: dict[tuple[str, Slot, str], dict[int, FoundContainer]] = defaultdict(dict)
    for container in containers:
        record = container.record
        by_launch[record.deployment, record.slot, record.launch].setdefault(record.rank, container)
    by_name: dict[str, list[Launch]] = defaultdict(list)
    for (name, _, _), ranks in sorted(by_launch.items()):
        by_name[name].append(_launch(ranks, answered, silent))
    return {name: Deployment(name, tuple(launches)) for name, launches in by_name.items()}


def _launch(
    ranks: Mapping[int, FoundContainer], answered: Collection[str], silent: Collection[str]
) -> Launch:
    record = ranks[min(ranks)].record

    def member(rank: int) -> Member:
        if found := ranks.get(rank):
            return Member(found.record.node, rank, "running" if found.running else "exited", found)
        node = record.roster[rank] if record.roster else f"the node of rank {rank}"
        # A node that this cluster.toml does not know may be any of those that gave no answer.
        gone = node in answered or not (silent or record.roster)
        return Member(node, rank, "missing" if gone else "unknown")

    return Launch(record, tuple(map(member, range(record.size))))


def _standing(launch: Launch) -> tuple[bool, str, str]:
    """Of two that have ended, the one that ran last counts: it may have been rolled back to."""
    last_start = "" if launch.alive else max(found.started_at for found in launch.containers)
    return launch.alive, last_start, launch.record.launch


def _best_by_slot(launches: Iterable[Launch]) -> dict[Slot, Launch]:
    best = {launch.record.slot: launch for launch in sorted(launches, key=_standing)}
    in_order = sorted(best, key=lambda slot: (_ROLE_ORDER.index(slot.role), slot.replica))
    return {slot: best[slot] for slot in in_order}


def no_such_deployment(name: str, others: Sequence[str] = ()) -> Finding:
    fix = "start it with `launcher serve`"
    if guess := nearest(name_from(name), others):
        fix = f"did you mean {guess}?"
    elif others:
        fix = f"use one of: {', '.join(others)}"
    return error("no-such-deployment", f"there is no deployment {name}", fix)


def name_from(reference: str) -> str:
    """The usual name of what `serve` starts for a model, a path or a variant."""
    return deployment_name(reference.partition(":")[0].removesuffix(f"/{RECIPE_FILE}"))
