"""The state of a deployment, from the states of its containers and their answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from launcher.errors import Finding, error, warning
from launcher.node.api import Health
from launcher.node.record import ROUTER, Record, Slot
from launcher.planning.running.deployments import Deployment, Launch
from launcher.planning.running.diagnosis import SERVE_AGAIN, describe_rank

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
    if health.state == "inscrutable":
        finding = error(
            "check-failed",
            f"{who} gave {health.detail}, and has no metrics that tell busy from wedged",
            "ask with a longer `launcher status --timeout`, and leave the engine's metrics on",
            node=record.node,
        )
        return Verdict("unknown", finding)
    if health.state == "stranger":
        finding = error(
            "port-taken",
            f"another program answers on port {record.port}, not {who}",
            "stop that program, or serve on another port",
            node=record.node,
        )
    elif health.detail == "unguarded":
        finding = error(
            "router-unguarded",
            f"{who} answers clients that have no key",
            "leave [router] docker_image out, or use a router of that version",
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
            f"read its logs, then {SERVE_AGAIN}",
            node=record.node,
            evidence=[health.detail],
        )
    return Verdict("failed", finding)


def judge_silence(record: Record, said: Sequence[str]) -> Verdict:
    """For a check that gave no answer, which says nothing about the engine."""
    finding = error(
        "check-failed",
        f"{record.deployment} ({describe_rank(record)}) could not be asked for a token",
        "ask again; the image needs python3 on its PATH",
        node=record.node,
        evidence=said,
    )
    return Verdict("unknown", finding)


def judge_pause(launch: Launch) -> Verdict | None:
    if not (paused := next((found for found in launch.containers if found.paused), None)):
        return None
    record = paused.record
    finding = error(
        "engine-wedged",
        f"{record.deployment} ({describe_rank(record)}) is paused, so it produces no tokens",
        f"run `docker unpause {paused.name}` there",
        node=record.node,
    )
    return Verdict("failed", finding)


def judge_absences(launch: Launch, problems: Mapping[str, Finding]) -> Verdict | None:
    """For a group with a rank that was not found, and none that exited."""
    name = launch.record.deployment
    for member in launch.members:
        if member.state == "missing":
            message = f"the container of {name}'s rank {member.rank} is gone"
            return Verdict("failed", error("rank-missing", message, SERVE_AGAIN, node=member.node))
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


def _judge_vacancy(
    name: str, slot: Slot, others: Sequence[Verdict], problems: Mapping[str, Finding]
) -> Verdict:
    """For a group of which no container was found."""
    if problems:
        return Verdict("unknown", next(iter(problems.values())))
    if slot == ROUTER and any(verdict.state == "starting" for verdict in others):
        return Verdict("starting")  # it is started last
    return Verdict("failed", error("rank-missing", f"{name}'s {slot} is gone", SERVE_AGAIN))


def find_strays(deployment: Deployment) -> list[Finding]:
    """A node that was unreachable during a `serve` may still run the earlier launch."""
    current = set(deployment.current.values())
    return [
        warning(
            "stray-container",
            f"a container of {deployment.name} runs here, but is not behind its URL",
            "unless a `serve` is at work, serve it again or stop it",
            node=member.node,
        )
        for launch in deployment.launches
        for member in launch.members
        if launch not in current and member.state == "running"
    ]


def judge_slots(
    deployment: Deployment, verdicts: Mapping[Launch, Verdict], problems: Mapping[str, Finding]
) -> Mapping[Slot, Verdict]:
    """`verdicts` are on the groups that were found, each taken alone."""
    return _excuse_router(
        {
            slot: verdicts[launch]
            if launch
            else _judge_vacancy(deployment.name, slot, list(verdicts.values()), problems)
            for slot, launch in deployment.current.items()
        }
    )


def _excuse_router(groups: Mapping[Slot, Verdict]) -> Mapping[Slot, Verdict]:
    """A router that gives no token may only have sent the request to a group that cannot."""
    router = groups.get(ROUTER)
    if not (router and router.finding and router.finding.code == "engine-wedged"):
        return groups
    others = [verdict for slot, verdict in groups.items() if slot != ROUTER]
    if all(verdict.state == "ready" for verdict in others):
        return groups
    model = next((verdict.model for verdict in others if verdict.model), "")
    return {**groups, ROUTER: Verdict("ready", model=model)}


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
