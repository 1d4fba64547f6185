"""Either a URL that has just produced a token, or the cause and a cluster as it was found."""

import asyncio
import random
from dataclasses import dataclass

from launcher.config.cluster import Node
from launcher.errors import ClusterFailure
from launcher.node.facts import ModelFiles
from launcher.node.record import Record
from launcher.operations.cluster.choice import choose_cluster
from launcher.operations.cluster.locking import deployment_lock
from launcher.operations.cluster.survey import survey_cluster
from launcher.operations.context import Context
from launcher.operations.events import Difference, Step, Timing
from launcher.operations.running.status import ContainerStatus, DeploymentStatus, url_of
from launcher.operations.serving.preparation import Preparation, prepare
from launcher.operations.serving.request import Request
from launcher.operations.serving.supervision import Vigil
from launcher.operations.serving.transaction import Transaction
from launcher.planning.cluster.survey import Survey
from launcher.planning.running.deployments import combined_fingerprint

_ATTEMPTS = 4  # at getting GPUs that other operators are after too


@dataclass(frozen=True)
class Served:
    status: DeploymentStatus
    node: Node  # the one behind the URL
    record: Record
    files: ModelFiles | None  # the model's, as the first engine's node holds them


async def serve(context: Context, request: Request) -> Served:
    intent = request.intent
    request.require_secrets()
    context.enforce([*intent.findings, *request.secrets.findings])
    context.emit(Timing("connecting and locking"))
    cluster = await choose_cluster(context, intent, request.cluster, request.nodes)
    async with deployment_lock(context, cluster.nodes, intent.name, "serve") as unreachable:
        attempts_left = _ATTEMPTS
        while True:
            context.emit(Timing("probing"))
            survey = await survey_cluster(context, cluster, intent.interest, unreachable)
            try:
                return await _launch(context, request, survey)
            except ClusterFailure as failure:
                attempts_left -= 1
                if not attempts_left or any(f.code != "claim-lost" for f in failure.findings):
                    raise
            context.emit(
                Step("another deployment was quicker to those GPUs or ports; planning again")
            )
            await asyncio.sleep(random.uniform(0, 2))  # so that two who both lost do not meet again


async def _launch(context: Context, request: Request, survey: Survey) -> Served:
    prepared = await prepare(context, request, survey)
    name, rollout = prepared.plan.name, prepared.rollout
    if not (rollout.waves or rollout.replaced):
        context.emit(Step(f"{name} runs as the recipe says; nothing to change"))
    elif rollout.differences:
        context.emit(Step(f"{name} runs with other settings, and is replaced:"))
    context.emit(Difference(tuple(map(prepared.redact, rollout.differences))))

    loading = [x for x in rollout.kept if prepared.verdict_on(x).state == "starting"]
    vigil = Vigil(request.patience, prepared.redact, request.show_logs)
    transaction = Transaction(context, name, survey.nodes, vigil)
    wait = request.wait or rollout.rolling
    model = await transaction.carry_out(rollout, loading, prepared.run_deferred_hooks, wait=wait)
    model = model or next((prepared.verdict_on(launch).model for launch in rollout.kept), "")
    return await _served(context, prepared, model, ready=wait or not (rollout.waves or loading))


async def _served(context: Context, prepared: Preparation, model: str, *, ready: bool) -> Served:
    plan, front = prepared.plan, prepared.plan.groups[-1].containers[0]
    records = [container.spec.record for container in plan.containers]
    fingerprints = {group.slot: group.record.fingerprint for group in plan.groups}
    fingerprints |= {x.record.slot: x.record.fingerprint for x in prepared.rollout.kept}
    status = DeploymentStatus(
        plan.name,
        plan.cluster,
        "ready" if ready else "starting",
        None,
        await url_of(context, front.node, front.spec.record),
        model,
        combined_fingerprint(fingerprints.values()),
        tuple(ContainerStatus(r.node, *r.slot, r.rank, "running", r.gpus) for r in records),
    )
    files = prepared.survey.facts[plan.containers[0].node.name].model
    return Served(status, front.node, front.spec.record, files)
