"""The labels on a container: all that later commands know, on whichever machine they run."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, NamedTuple

from launcher.addresses import host_and_port

SCHEMA_VERSION = 1
SCHEMA_LABEL = "launcher.schema"
DEPLOYMENT_LABEL = "launcher.deployment"
CLAIMS_LABEL = "launcher.claims"
RECORD_LABEL = "launcher.record"


class Slot(NamedTuple):
    """A group's place in a deployment, whichever launch fills it."""

    role: str
    replica: int

    def __str__(self) -> str:
        return "router" if self == ROUTER else f"{self.role} {self.replica}"


ROUTER = Slot("router", 0)


@dataclass(frozen=True)
class Record:
    """A stored format: a new field needs a default, and no field may change its meaning."""

    deployment: str
    cluster: str
    engine: str
    launch: str  # one start of one group; later ones sort higher
    role: str
    replica: int
    rank: int
    size: int
    node: str
    address: str
    host: str
    port: int
    init_port: int
    # The group's nodes by rank. Only its first ranks carry it, so that labels stay small.
    roster: tuple[str, ...] = ()
    tls: bool = False
    routed: bool = False  # a router stands before this group
    upstreams: tuple[Slot, ...] = ()  # the groups behind this router
    gpus: tuple[int, ...] = ()
    ports: tuple[int, ...] = ()
    # With these, the engine's command and variables are read back from Docker's own account.
    argv_length: int = 0
    env_names: tuple[str, ...] = ()
    secret_names: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    fingerprint: str = ""

    @property
    def slot(self) -> Slot:
        return Slot(self.role, self.replica)

    @property
    def is_router(self) -> bool:
        return self.slot == ROUTER

    @property
    def upstream_url(self) -> str:
        """Where a router reaches this group."""
        return self.url_at(self.address)

    def url_at(self, host: str) -> str:
        return f"{'https' if self.tls else 'http'}://{host_and_port(host, self.port)}"

    @property
    def claims(self) -> frozenset[str]:
        """What no other running container on the node may have."""
        return frozenset([*(f"gpu:{i}" for i in self.gpus), *(f"port:{p}" for p in self.ports)])

    def labels(self) -> dict[str, str]:
        return {
            SCHEMA_LABEL: str(SCHEMA_VERSION),
            DEPLOYMENT_LABEL: self.deployment,
            CLAIMS_LABEL: " ".join(sorted(self.claims)),
            RECORD_LABEL: json.dumps(asdict(self), separators=(",", ":")),
        }


def read_record(labels: Mapping[str, str]) -> Record | None:
    """None for labels that a newer launcher wrote, or that are damaged."""
    try:
        if int(labels[SCHEMA_LABEL]) > SCHEMA_VERSION:
            return None
        stored = json.loads(labels[RECORD_LABEL])
        known = {f.name: _frozen(stored[f.name]) for f in fields(Record) if f.name in stored}
        known["upstreams"] = tuple(Slot(*pair) for pair in known.get("upstreams", ()))
        return Record(**known)
    except (KeyError, TypeError, ValueError):
        return None


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


@dataclass(frozen=True)
class FoundContainer:
    """A container of ours, as Docker describes it."""

    id: str
    name: str
    record: Record
    running: bool
    exit_code: int = 0
    paused: bool = False  # it counts as running
    out_of_memory: bool = False
    start_error: str = ""  # Docker's, where the process never ran
    started_at: str = ""
    finished_at: str = ""
    image: str = ""
    image_id: str = ""
    command: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)

    @property
    def argv(self) -> tuple[str, ...]:
        return self.command[len(self.command) - self.record.argv_length :]

    @property
    def env(self) -> dict[str, str]:
        return {name: self.environment.get(name, "") for name in self.record.env_names}

    @property
    def secrets(self) -> dict[str, str]:
        return {name: self.environment.get(name, "") for name in self.record.secret_names}
