"""What a node reports about itself. None always means that it could not tell."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from ipaddress import IPv4Interface, IPv6Interface
from typing import Any

from launcher.node.record import FoundContainer, Record

GIB = 2**30
BASES_LABEL = "launcher.bases"


@dataclass(frozen=True)
class Account:
    """The SSH user."""

    name: str
    home: str
    uid: int | None = None
    gid: int | None = None
    groups: tuple[int, ...] = ()


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str = ""
    memory: int | None = None  # bytes; None where the GPU shares the host's, as on a DGX Spark
    used: int | None = None
    driver: str = ""

    @property
    def busy(self) -> bool:
        """A display server's few hundred megabytes do not count."""
        return bool(self.memory and self.used and self.used > self.memory * 0.05)


@dataclass(frozen=True)
class Interface:
    """One address of one network interface."""

    name: str
    address: IPv4Interface | IPv6Interface
    up: bool = True
    mtu: int | None = None
    megabits: int | None = None
    wireless: bool = False

    @property
    def ip(self) -> str:
        return str(self.address.ip)


@dataclass(frozen=True)
class Gid:
    index: int
    kind: str  # "RoCE v2" or "IB/RoCE v1"
    interface: str
    ip: str | None  # where it maps an IPv4 address


@dataclass(frozen=True)
class RdmaPort:
    device: str
    number: int
    active: bool
    link_layer: str  # "InfiniBand" or "Ethernet"
    gigabits: float
    interfaces: tuple[str, ...] = ()
    gids: tuple[Gid, ...] = ()

    def __str__(self) -> str:
        return f"{self.device}:{self.number}"


@dataclass(frozen=True)
class Docker:
    problem: str | None = None  # what it said instead of answering
    rootless: bool = False
    gpu_runtime: bool = False
    can_raise_limits: bool = True
    free_disk: int | None = None


@dataclass(frozen=True)
class Image:
    id: str
    content: str  # equal for equal images, whichever store holds them
    entrypoint: tuple[str, ...] = ()
    digests: tuple[str, ...] = ()
    size: int = 0
    bases: tuple[str, ...] = ()  # the content of the images that the launcher built it from


@dataclass(frozen=True)
class Cache:
    """The Hugging Face cache, with links resolved."""

    home: str
    hub: str
    writable: bool = True
    free_disk: int | None = None


@dataclass(frozen=True)
class ModelFiles:
    folder: str
    sizes: Mapping[str, int]
    config: Mapping[str, Any]
    shards: Collection[str] = ()  # those that its indexes name
    short: Collection[str] = ()  # files that hold less than their own headers promise
    hashes: Mapping[str, str] = field(default_factory=dict)  # SHA-256, where it was asked for
    samples: Mapping[str, str] = field(default_factory=dict)  # a checksum of each file's end


@dataclass(frozen=True)
class SymbolicLink:
    path: str  # within the hub cache, or the model's folder
    text: str
    real: str  # where it finally leads


@dataclass(frozen=True)
class NodeFacts:
    account: Account
    cache: Cache
    state_dir: str  # on a local disk: the containers' home, with their compile caches
    probed: bool = True
    hostname: str = ""
    cpus: int | None = None
    memory: int | None = None
    gpus: tuple[Gpu, ...] = ()
    gpu_problem: str | None = None
    interfaces: tuple[Interface, ...] = ()
    management_ip: str | None = None
    rdma_ports: tuple[RdmaPort, ...] = ()
    rdma_device_files: bool = False
    listening: frozenset[int] = frozenset()
    docker: Docker = Docker()
    containers: tuple[FoundContainer, ...] = ()
    images: Mapping[str, Image] = field(default_factory=dict)
    model: ModelFiles | None = None  # at its path, or the snapshot that this node would choose
    snapshots: Mapping[str, ModelFiles] = field(default_factory=dict)  # by commit
    refs: Mapping[str, str] = field(default_factory=dict)
    model_links: tuple[SymbolicLink, ...] = ()
    has_recipe_folder: bool = False
    missing_paths: tuple[str, ...] = ()

    @property
    def unified_memory(self) -> bool:
        return self.probed and any(gpu.memory is None for gpu in self.gpus)

    @property
    def running(self) -> list[Record]:
        return [container.record for container in self.containers if container.running]

    @property
    def claimed_gpus(self) -> set[int]:
        return {index for record in self.running for index in record.gpus}

    def resolve(self, path: str) -> str:
        """A path under ~ is under this node's home, not the operator's."""
        return self.account.home + path[1:] if path == "~" or path.startswith("~/") else path
