"""What only the image can tell: whether it takes the flags, and whether its ranks can talk."""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from launcher.addresses import host_and_port
from launcher.errors import ClusterFailure, Finding, error, info
from launcher.node import docker, docker_errors
from launcher.node.command import Reply
from launcher.node.scripts import source
from launcher.operations.cluster.trials import run_trial
from launcher.operations.concurrency import all_or_first_failure
from launcher.operations.context import Context
from launcher.operations.events import Step
from launcher.planning.checks import trials
from launcher.planning.checks.cluster import Audit
from launcher.planning.cluster.survey import Survey
from launcher.planning.hostlist import fold
from launcher.planning.layout.plan import Container, Group, Plan
from launcher.planning.recipe.intent import Intent
from launcher.planning.running.diagnosis import (
    Witness,
    explain_tcp_fallback,
    known_cause,
    last_words,
)
from launcher.planning.running.redaction import redactor
from launcher.transport.fanout import every

_SECONDS = 240  # for one trial; most of it goes on importing torch
_KILLED = 137


@dataclass(frozen=True)
class Bandwidth:
    nodes: Sequence[str]
    ranks: int
    backend: str
    transport: str
    gigabits: float


async def look_deeper(
    context: Context, intent: Intent, plan: Plan, survey: Survey, *, blocked: bool
) -> tuple[Audit, list[Bandwidth]]:
    """`blocked`: the network has failed a simpler test, so an all-reduce would only wait."""
    examiner = _Examiner(context, survey)
    await every(plan.containers, lambda c: context.fleet.run(c.node, docker.make_folders(c.spec)))

    context.emit(Step("giving the flags to the image's own parser"))
    parsed = await asyncio.gather(*map(examiner.parse, _one_of_each_kind(plan, intent)))
    audit = {"flags": [finding for found in parsed for finding in found]}

    groups = [g for g in plan.groups if len(g.containers) > 1 or len(g.record.gpus) > 1]
    if blocked or not groups:
        reason = "the network must be mended first" if blocked else "each group has a single rank"
        audit["all-reduce"] = [info("all-reduce-unchecked", f"no all-reduce was run, as {reason}")]
    else:
        context.emit(Step("running an all-reduce"))
        ports = trials.spare_ports([survey.facts[g.record.node] for g in groups], survey.init_port)
        reduced = await asyncio.gather(*map(examiner.all_reduce, groups, ports))
        audit["all-reduce"] = [finding for found in reduced for finding in found]

    redact = redactor(plan.secret_values)
    for found in audit.values():
        found[:] = (replace(f, evidence=tuple(map(redact, f.evidence))) for f in found)
    return audit, examiner.bandwidths


def _one_of_each_kind(plan: Plan, intent: Intent) -> list[list[Container]]:
    """A head and a worker for each role, together where they share an image."""
    kinds: dict[tuple[str, str], list[Container]] = {}
    for group in plan.groups:
        # Under Ray, the workers run no engine of their own.
        ranks = group.containers[: 1 if intent.backend == "ray" else 2]
        for container in ranks if group.record.replica == 0 else ():
            kinds.setdefault((group.record.role, container.spec.image), []).append(container)
    return list(kinds.values())


class _Examiner:
    def __init__(self, context: Context, survey: Survey) -> None:
        self.context, self.survey = context, survey
        self.bandwidths: list[Bandwidth] = []

    async def parse(self, containers: Sequence[Container]) -> list[Finding]:
        first = containers[0]
        argvs = json.dumps([container.spec.argv for container in containers])
        try:
            reply = await self._run(first, "parse_flags.py", [argvs], gpus=False)
        except ClusterFailure as failure:
            return list(failure.findings)
        verdicts = trials.last_json(reply.text, '[["') or [["unknown", "its parser gave no answer"]]
        image, node = first.spec.image, first.node.name
        return [
            error(
                "bad-flag",
                f"{image} refuses the flags",
                "correct the recipe's args or flags, or use another docker_image",
                node=node,
                evidence=[said],
            )
            if verdict == "refused"
            else info("flags-unchecked", f"{image} did not check the flags", evidence=[said])
            for verdict, said in verdicts
            if verdict != "accepted"
        ]

    async def all_reduce(self, group: Group, port: int) -> list[Finding]:
        containers, facts = group.containers, self.survey.facts
        nodes = [container.node.name for container in containers]
        findings = []
        gpus = len(group.record.gpus)
        if any(trials.gpus_in_use(c, facts[c.node.name]) for c in containers):
            gpus, message = 0, f"NCCL was not tested, as GPUs on {fold(nodes)} are in use"
            findings.append(info("all-reduce-unchecked", message, "stop what runs there first"))
            if len(containers) == 1:
                return findings
        backend, each = ("nccl", gpus) if gpus else ("gloo", 1)
        address = host_and_port(containers[0].variables["LAUNCHER_HEAD_IP"], port)

        async def take_part(container: Container) -> Reply:
            place = (container.spec.record.rank, len(containers), each)
            words = [backend, address, *map(str, place)]
            reply = await self._run(container, "all_reduce.py", words, gpus=bool(gpus))
            _require_result(container, reply)
            return reply

        try:
            head, *_ = await all_or_first_failure(*map(take_part, containers))
        except ClusterFailure as failure:
            return [*findings, *failure.findings]
        transport = trials.nccl_transport(head.text) if gpus else "TCP"
        if len(containers) == 1:
            transport = "the node's own links"
        gigabits = trials.last_json(head.text, '{"gigabits"')["gigabits"]
        self.bandwidths.append(Bandwidth(nodes, len(nodes) * each, backend, transport, gigabits))
        if gpus and transport == "TCP" and all(container.rails for container in containers):
            findings.append(explain_tcp_fallback(Witness(group.record, head.text.splitlines())))
        return findings

    async def _run(
        self, container: Container, script: str, words: Sequence[str], *, gpus: bool
    ) -> Reply:
        node, argv = container.node, ("python3", "-c", source(script), *words)
        command = trials.in_place_of(
            container, self.survey.facts[node.name], argv, _SECONDS, gpus=gpus
        )
        reply = await run_trial(self.context, node, command)
        if reply.exit_code == docker.DAEMON_ERROR or reply.stderr.startswith(b"docker: "):
            raise ClusterFailure(
                docker_errors.failure(node.name, f"run {container.spec.image}", reply)
            )
        return reply


def _require_result(container: Container, reply: Reply) -> None:
    result, node = trials.last_json(reply.text, '{"gigabits"'), container.node.name
    if result and result["gigabits"] is None:
        message = f"no all-reduce was run, as {container.spec.image} has no torch"
        raise ClusterFailure(info("all-reduce-unchecked", message))
    if result:
        return
    lines = reply.text.splitlines()
    cause, fix = "it ended with an error", "check the addresses and interfaces set in [env]"
    if reply.exit_code == _KILLED:
        cause = f"it was killed, or had not finished after {_SECONDS} s"
    if (clue := known_cause(lines)) and not clue[0].may_be_an_echo:
        cause, fix = clue[0].cause, clue[0].fix
    message = f"the all-reduce failed: {cause}"
    raise ClusterFailure(
        error("all-reduce-failed", message, fix, node=node, evidence=last_words(lines))
    )
