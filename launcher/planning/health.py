"""The state of a deployment, from the states of its containers and their answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from launcher.errors import Finding, error
from launcher.node.api import Health
from launcher.node.record import Record, Slot
from launcher.planning.deployments import Launch
from launcher.planning.diagnosis import describe_rank

State = Literal["starting", "ready", "degraded", "failed", "unknown"]


@dataclass(frozen=True)
class Verdict:
    state: State
    finding: Finding | None = None
    model: str = ""  # as the API names it


def judge_answer(record: Record, health: Health) -> Verdict:
    """For a group whose containers all run."""
    who = f"{record.deployment} ({describe_rank(record)})"
    if health.state in ("ready", "busy"):
        return Verdict("ready", model=health.model)
    if health.state == "starting":
        return Verdict("starting")
    if health.state == "stranger":
        finding = error(
            "port-taken",
            f"another program answers on port {record.port}, not {who}",
            "stop that program, or serve on another port",
            node=record.node,
        )
    elif health.state == "refused":
        finding = error(
            "inference-refused",
            f"{who} is up, but refuses a one-token request",
            "give an API key through api_key_env, and check that the model generates or embeds",
            node=record.node,
            evidence=[health.detail],
        )
    else:
        finding = error(
            "engine-wedged",
            f"{who} runs, but no longer produces tokens",
            "read its logs, then serve it again to restart it",
            node=record.node,
            evidence=[health.detail],
        )
    return Verdict("failed", finding)


def judge_absences(launch: Launch, problems: Mapping[str, Finding]) -> Verdict | None:
    """For a group with a rank that was not found, and none that exited."""
    name = launch.record.deployment
    for member in launch.members:
        if member.state == "missing":
            message = f"the container of {name}'s rank {member.rank} is gone"
            return Verdict(
                "failed", error("rank-missing", message, "serve it again", node=member.node)
            )
    for member in launch.members:
        if member.state == "unknown":
            problem = problems.get(member.node) or next(iter(problems.values()), None)
            unlisted = error(
                "node-unlisted",
                f"{name}'s rank {member.rank} is on a node that this cluster.toml does not list",
                "add the node to the cluster",
                node=member.node,
            )
            return Verdict("unknown", problem or unlisted)
    return None


def judge_vacancy(
    name: str, slot: Slot, others: Sequence[Verdict], problems: Mapping[str, Finding]
) -> Verdict:
    """For a group of which no container was found."""
    if problems:
        return Verdict("unknown", next(iter(problems.values())))
    if slot[0] == "router" and any(verdict.state == "starting" for verdict in others):
        return Verdict("starting")  # it is started last
    group = "router" if slot[0] == "router" else f"{slot[0]} {slot[1]}"
    return Verdict("failed", error("rank-missing", f"{name}'s {group} is gone", "serve it again"))


def judge_deployment(groups: Mapping[Slot, Verdict]) -> Verdict:
    """The last group is the one behind the URL."""
    verdicts = list(groups.values())
    front, states = verdicts[-1], {verdict.state for verdict in verdicts}
    if states == {"ready"}:
        return front
    finding = next((verdict.finding for verdict in verdicts if verdict.finding), None)
    roles_served = {role for (role, _), verdict in groups.items() if verdict.state == "ready"}
    if roles_served == {role for role, _ in groups}:
        return Verdict("degraded", finding, front.model)
    worst_first: tuple[State, ...] = ("failed", "unknown", "starting")
    state = next(state for state in worst_first if state in states)
    return Verdict(state, next(v.finding for v in verdicts if v.state == state))
