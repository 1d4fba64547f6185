"""A cluster as it was found."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from launcher.config.cluster import Cluster, Node
from launcher.errors import Finding, error
from launcher.node.facts import NodeFacts
from launcher.planning.running.deployments import Deployment, gather_deployments


@dataclass(frozen=True)
class Survey:
    cluster: Cluster
    init_port: int
    facts: Mapping[str, NodeFacts]  # by node name, for the nodes that can be used
    problems: Mapping[str, Finding] = field(default_factory=dict)  # why the others cannot

    @cached_property
    def nodes(self) -> Mapping[str, Node]:
        """All of the cluster's nodes by name, in placement order."""
        return {node.name: node for node in self.cluster.nodes}

    @cached_property
    def usable(self) -> list[Node]:
        return [node for node in self.cluster.nodes if node.name in self.facts]

    @cached_property
    def deployments(self) -> Mapping[str, Deployment]:
        containers = (found for facts in self.facts.values() for found in facts.containers)
        return gather_deployments(containers, self.facts, self.problems)

    def deployment(self, name: str) -> Deployment:
        return self.deployments.get(name) or Deployment(name)


def broken_drivers(nodes: Mapping[str, NodeFacts]) -> Iterator[Finding]:
    for name, facts in nodes.items():
        if facts.gpu_problem:
            yield error(
                "gpu-driver-broken",
                "nvidia-smi cannot list the GPUs",
                "reinstall the NVIDIA driver, or reboot if it was just upgraded",
                node=name,
                evidence=[facts.gpu_problem],
            )
