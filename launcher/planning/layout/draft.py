"""A plan in the making: what the planning of every kind of group has in common."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from launcher.config.cluster import Node
from launcher.engines.engine import Invocation, Sizes
from launcher.errors import Finding
from launcher.node import paths
from launcher.node.docker import ContainerSpec, Secret
from launcher.node.facts import RdmaPort
from launcher.node.record import ROUTER, Record, Slot
from launcher.planning.cluster.network import Link, Network, choose_network
from launcher.planning.cluster.rails import Rails, choose_rails
from launcher.planning.cluster.survey import Survey
from launcher.planning.layout import runtime
from launcher.planning.layout.fingerprint import group_fingerprint
from launcher.planning.layout.ports import Ports
from launcher.planning.recipe.intent import Intent, Process
from launcher.planning.recipe.secrets import TLS_CERT, TLS_KEY, Secrets, from_variable, looks_secret
from launcher.planning.staging.images import PinnedImage
from launcher.planning.staging.models import Stock

_TEMPLATE = re.compile(r"\$\{(LAUNCHER_\w+)\}")


def expand(text: str, variables: Mapping[str, str]) -> str:
    return _TEMPLATE.sub(lambda match: variables.get(match[1], match[0]), text)


def template_variables(
    link: Link, head: str, rank: int, rails: Sequence[RdmaPort]
) -> dict[str, str]:
    return {
        "LAUNCHER_NODE_IP": link.address,
        "LAUNCHER_HEAD_IP": head,
        "LAUNCHER_NODE_RANK": str(rank),
        "LAUNCHER_IB_HCA": ",".join(dict.fromkeys(port.device for port in rails)),
        "LAUNCHER_RECIPE_DIR": paths.RECIPE_DIR,
    }


@dataclass
class Draft:
    intent: Intent
    secrets: Secrets
    survey: Survey
    launch: str
    ports: Mapping[Slot, Ports]
    images: Mapping[str, PinnedImage]
    stock: Stock | None
    findings: list[Finding] = field(default_factory=list)

    @cached_property
    def cluster_network(self) -> Network:
        """Chosen among all the nodes, so that adding a replica moves no other's address."""
        return choose_network(
            self.survey.usable, self.survey, loopback=self.intent.backend != "ray"
        )

    @cached_property
    def cluster_rails(self) -> Rails:
        return choose_rails(self.survey.usable, self.survey, self.cluster_network)

    def front_host(self, node: Node, variables: Mapping[str, str]) -> str:
        """A laptop serves itself; a node serves its network."""
        usual = "127.0.0.1" if node.ssh_ip == "local" else "0.0.0.0"
        return expand(self.intent.host or usual, variables)

    def recipe_dir(self, node: Node) -> str:
        return runtime.recipe_folder(self.survey.facts[node.name], self.intent.files.digest)

    def group_record(
        self, slot: Slot, nodes: Sequence[Node], process: Process, sizes: Sizes | None
    ) -> Record:
        """Rank 0's record, less what only the container itself can tell."""
        return Record(
            self.intent.name,
            self.survey.cluster.name,
            self.intent.engine.name,
            self.launch,
            *slot,
            rank=0,
            size=len(nodes),
            node=nodes[0].name,
            address="",
            host="",
            port=self.ports[slot].api,
            init_port=self.ports[slot].private.start,
            roster=tuple(node.name for node in nodes),
            routed=self.intent.router is not None and slot != ROUTER,
            fingerprint=group_fingerprint(
                self.intent, self.images, self.stock, slot, len(nodes), process, sizes
            ),
        )

    def spec(
        self,
        node: Node,
        process: Process,
        invocation: Invocation,
        around: runtime.Runtime,
        secrets: dict[str, Secret],
        record: Record,
        variables: Mapping[str, str],
    ) -> ContainerSpec:
        written = {k: expand(v, variables) for k, v in {**node.env, **process.env}.items()}
        secrets = secrets | {k: from_variable(k, v) for k, v in written.items() if looks_secret(k)}
        env = {**around.env, **invocation.env, **written}
        env = {name: value for name, value in env.items() if name not in secrets}
        prelude = invocation.prelude
        if record.tls and self.secrets.tls:
            secrets[TLS_CERT], secrets[TLS_KEY] = self.secrets.tls
            prelude = runtime.WRITE_TLS_FILES + prelude
        facts, pinned = self.survey.facts[node.name], self.images[process.image]
        image = facts.images.get(pinned.name) or next(iter(pinned.holders.values()), None)
        options = around.options
        if self.intent.files.digest:
            options += runtime.bind(self.recipe_dir(node), paths.RECIPE_DIR, read_only=True)
        record = replace(
            record,
            argv_length=len(invocation.argv),
            env_names=tuple(env),
            secret_names=tuple(secrets),
            options=options,
        )
        return ContainerSpec(
            runtime.container_name(record),
            pinned.name,
            invocation.argv,
            runtime.image_wrapper(image, invocation.argv) + prelude,
            env,
            secrets,
            options,
            around.folders,
            record,
        )
