"""Where a trial can run without being in a deployment's way, and what its output means."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from launcher.node import trial
from launcher.node.command import Command
from launcher.node.facts import NodeFacts
from launcher.planning.cluster.rails import NCCL_NAMES_ITS_NETWORK
from launcher.planning.layout.plan import Container, Plan
from launcher.planning.layout.runtime import image_wrapper

_NCCL_NETWORK = re.compile(r"NCCL INFO Using network (.+)")


@dataclass(frozen=True)
class Meeting:
    parties: Sequence[Container]  # each on its own node; the first listens on `port`
    port: int
    high_ports: bool = True  # they also connect to each other at random ports


def meetings_of(plan: Plan) -> list[Meeting]:
    """The connections between nodes that a plan needs, and no others."""
    engines = [group for group in plan.groups if group.sizes]
    meetings = [Meeting(group.containers, group.record.init_port) for group in engines]
    heads = [group.containers[0] for group in engines]
    if engines[0].record.routed:
        router = plan.groups[-1].containers[0]
        meetings += (Meeting((head, router), head.spec.record.port, False) for head in heads)
    if engines[0].record.role != "engine":
        apart = list({head.node.name: head for head in heads}.values())
        meetings.append(Meeting(apart, apart[0].spec.record.init_port))
    return [m for m in meetings if len({party.node.name for party in m.parties}) > 1]


def image_at_hand(facts: NodeFacts, preferred: str | None) -> str | None:
    """An image that needs no pull: the recipe's, a deployment's, or an engine's own."""
    if preferred in facts.images:
        return preferred
    deployed = sorted(facts.containers, key=lambda found: not found.running)
    return next(iter([*(found.image_id for found in deployed), *facts.images]), None)


def taken_ports(facts: NodeFacts) -> set[int]:
    return {port for record in facts.running for port in record.ports} | facts.listening


def spare_ports(heads: Sequence[NodeFacts], first: int) -> Iterator[int]:
    taken = {port for facts in heads for port in taken_ports(facts)}
    return (port for port in count(first) if port not in taken)


def gpus_in_use(container: Container, facts: NodeFacts) -> bool:
    """Even a trial's CUDA context could run a full GPU out of memory."""
    held = facts.claimed_gpus | {gpu.index for gpu in facts.gpus if gpu.busy}
    return not held.isdisjoint(container.spec.record.gpus)


def in_place_of(
    container: Container, facts: NodeFacts, argv: Sequence[str], seconds: int, *, gpus: bool
) -> Command:
    """Runs `argv` as the engine would be run, but without its secrets, name and labels."""
    spec, options = container.spec, list(container.spec.options)
    env = {**spec.env, **NCCL_NAMES_ITS_NETWORK}
    if not gpus and "--gpus" in options:
        del options[(position := options.index("--gpus")) : position + 2]
        env["NVIDIA_VISIBLE_DEVICES"] = "void"  # for a Docker whose default runtime is NVIDIA's
    options += (word for name, value in env.items() for word in ("--env", f"{name}={value}"))
    wrapper = image_wrapper(facts.images[spec.image], spec.argv)
    return trial.leashed(spec.image, options, (*wrapper, *argv), seconds)


def last_json(output: str, opening: str) -> Any:
    """A script's answer, among whatever the libraries print. None if there is none."""
    for line in reversed(output.splitlines()):
        if line.startswith(opening):
            try:
                return json.loads(line)
            except ValueError:
                continue
    return None


def nccl_transport(output: str) -> str:
    """As NCCL's own log names it. Socket is TCP, and IB covers RoCE."""
    if not (match := _NCCL_NETWORK.search(output)):
        return "unknown"
    name = match[1].strip()
    if name == "Socket":
        return "TCP"
    name = "RDMA" if name.startswith("IB") else name
    return f"{name} with GPUDirect" if "GDRDMA" in output else name
