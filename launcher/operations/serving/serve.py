"""Either a URL that has just produced a token, or the cause and a cluster as it was found."""

import asyncio
import random
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cached_property

from launcher.config.cluster import Node
from launcher.errors import BadInput, ClusterFailure, errors_in
from launcher.node.facts import ModelFiles
from launcher.node.record import Record
from launcher.operations.cluster.choice import choose_cluster
from launcher.operations.cluster.locking import deployment_lock
from launcher.operations.cluster.requirements import check_requirements
from launcher.operations.context import Context, enforce
from launcher.operations.events import Difference, Stage, Step
from launcher.operations.running.status import ContainerStatus, DeploymentStatus, examine, url_of
from launcher.operations.serving.hooks import run_hooks
from launcher.operations.serving.request import Request, look, plan_on, redactor_of, unused_nodes
from launcher.operations.serving.supervision import Vigil
from launcher.operations.serving.transaction import Transaction
from launcher.planning.checks.launch import CURABLE, check_launch
from launcher.planning.cluster.survey import Survey
from launcher.planning.layout.hooks import HookRun, plan_hooks
from launcher.planning.layout.plan import Plan
from launcher.planning.layout.rollout import Rollout, plan_rollout
from launcher.planning.running.deployments import combined_fingerprint
from launcher.planning.running.health import Verdict
from launcher.planning.staging.needs import Needs, model_drift, needs_of, obstacles

_ATTEMPTS = 4  # at getting GPUs that other operators are after too
_CHECKING = "planning and checking"


@dataclass(frozen=True)
class Served:
    status: DeploymentStatus
    node: Node  # the one behind the URL
    record: Record
    files: ModelFiles | None  # the model's, as the first engine's node holds them


async def serve(context: Context, request: Request) -> Served:
    intent = request.intent
    if unset := errors_in(request.secrets.findings):
        raise BadInput(*unset)
    enforce(context, [*intent.findings, *request.secrets.findings], force=False)
    context.emit(Stage("connecting and locking"))
    cluster = await choose_cluster(context, intent, request.cluster, request.nodes)
    async with deployment_lock(context, cluster.nodes, intent.name, "serve") as unreachable:
        attempts_left = _ATTEMPTS
        while True:
            context.emit(Stage("probing"))
            survey = await look(context, request, cluster, unreachable)
            try:
                return await _Launching(context, request, survey, plan_on(request, survey)).run()
            except ClusterFailure as failure:
                attempts_left -= 1
                if not attempts_left or any(f.code != "claim-lost" for f in failure.findings):
                    raise
            context.emit(
                Step("another deployment was quicker to those GPUs or ports; planning again")
            )
            await asyncio.sleep(random.uniform(0, 2))  # so that two who both lost do not meet again


@dataclass
class _Launching:
    context: Context
    request: Request
    survey: Survey
    plan: Plan
    verdicts: dict[str, Verdict] = field(default_factory=dict)  # on running groups, by container

    async def run(self) -> Served:
        self.context.emit(Stage(_CHECKING))
        rollout = await self._rollout()
        hooks: list[HookRun] = []
        if self._needs() or rollout.waves:
            rollout, hooks = await self._prepare(rollout)
        if not (rollout.waves or rollout.replaced):
            self.context.emit(Step(f"{self.plan.name} runs as the recipe says; nothing to change"))
        self.context.emit(Difference(tuple(map(self._redact, rollout.differences))))

        async def before_first_start() -> None:
            if hooks:
                await run_hooks(self.context, hooks, self._redact)
                self._check(rollout, await self._look_again())

        verdicts = {launch: self.verdicts[launch.containers[0].id] for launch in rollout.kept}
        loading = [launch for launch, verdict in verdicts.items() if verdict.state == "starting"]
        vigil = Vigil(self.request.patience, self._redact, self.request.show_logs)
        transaction = Transaction(self.context, self.plan.name, self.survey.nodes, vigil)
        model = await transaction.carry_out(
            rollout, loading, before_first_start, wait=self.request.wait
        )
        model = model or next((verdict.model for verdict in verdicts.values()), "")
        ready = self.request.wait or rollout.rolling or not (rollout.waves or loading)
        return await self._served(rollout, model, ready=ready)

    async def _prepare(self, rollout: Rollout) -> tuple[Rollout, list[HookRun]]:
        """All that can be done while the old deployment serves. Returns the hooks still to run."""
        context, intent = self.context, self.request.intent
        hooks = plan_hooks(context.inventory, self.plan.cluster, intent, rollout.starting)
        self._check(rollout, self.survey, later=CURABLE if hooks else ())
        hooks_ran = bool(hooks and not rollout.replaced)
        if hooks_ran:
            await self._stage(replace(self._needs(), images=[], stock=None))  # hooks use the files
            await run_hooks(context, hooks, self._redact)
            hooks, rollout = [], await self._plan_again()
            self._check(rollout, self.survey)
        needs = self._needs()
        if needs.stock and any(intent.model in f.missing_paths for f in self.survey.facts.values()):
            needs = replace(needs, stock=None)  # there is nothing to copy: a hook has to make it
        if await self._stage(needs):
            rollout = await self._plan_again()
            if not hooks_ran:
                hooks = plan_hooks(context.inventory, self.plan.cluster, intent, rollout.starting)
            self._needs()
            self._check(rollout, self.survey, later=CURABLE if hooks else ())
        enforce(
            context, await check_requirements(context, rollout.starting), force=self.request.force
        )
        return rollout, hooks

    def _needs(self) -> Needs:
        """Refuses what staging cannot put right."""
        intent = self.request.intent
        needs = needs_of(intent, self.survey, self.plan.runs)
        findings = [*obstacles(intent, self.survey, needs), *model_drift(intent, needs)]
        enforce(self.context, findings, force=self.request.force)
        return needs

    async def _stage(self, needs: Needs) -> bool:
        if needs:
            from launcher.operations.staging.stage import stage  # a warm start has no use for it

            self.context.emit(Stage("staging"))
            intent = self.request.intent
            await stage(self.context, intent, self.survey, needs, model=bool(needs.model))
        return bool(needs)

    async def _rollout(self) -> Rollout:
        """A group that matches the plan is kept only if it works, or is still loading."""
        kept = plan_rollout(self.plan, self.survey).kept
        unasked = [launch for launch in kept if launch.containers[0].id not in self.verdicts]
        verdicts = await asyncio.gather(
            *(examine(self.context, launch, self.survey.nodes, {}) for launch in unasked)
        )
        for launch, verdict in zip(unasked, verdicts, strict=True):
            self.verdicts[launch.containers[0].id] = verdict
            if verdict.finding and verdict.state == "unknown":
                raise ClusterFailure(verdict.finding)
            if verdict.finding:
                self.context.emit(Step(f"{verdict.finding.message}; restarting it"))
        broken = [
            x.record.slot for x in kept if self.verdicts[x.containers[0].id].state == "failed"
        ]
        return plan_rollout(self.plan, self.survey, broken)

    async def _look_again(self) -> Survey:
        return await look(self.context, self.request, self.survey.cluster, self.survey.problems)

    async def _plan_again(self) -> Rollout:
        """On the same nodes, since those are the ones that were prepared."""
        self.context.emit(Stage(_CHECKING))
        self.survey = await self._look_again()
        self.plan = plan_on(self.request, self.survey, {node.name for node in self.plan.nodes})
        return await self._rollout()

    def _check(self, rollout: Rollout, survey: Survey, later: Collection[str] = ()) -> None:
        if lost := [survey.problems[n.name] for n in self.plan.nodes if n.name in survey.problems]:
            raise ClusterFailure(*lost)
        findings = unused_nodes(self.request, survey)
        findings += check_launch(self.request.intent, self.plan, rollout.starting, survey)
        enforce(self.context, findings, force=self.request.force, later=later)

    @cached_property
    def _redact(self) -> Callable[[str], str]:
        return redactor_of(self.plan, self.survey)

    async def _served(self, rollout: Rollout, model: str, *, ready: bool) -> Served:
        front = self.plan.groups[-1].containers[0]
        records = [container.spec.record for container in self.plan.containers]
        fingerprints = {group.slot: group.record.fingerprint for group in self.plan.groups}
        fingerprints |= {launch.record.slot: launch.record.fingerprint for launch in rollout.kept}
        status = DeploymentStatus(
            self.plan.name,
            self.plan.cluster,
            "ready" if ready else "starting",
            None,
            await url_of(self.context, front.node, front.spec.record),
            model,
            combined_fingerprint(fingerprints.values()),
            tuple(ContainerStatus(r.node, *r.slot, r.rank, "running", r.gpus) for r in records),
        )
        files = self.survey.facts[self.plan.containers[0].node.name].model
        return Served(status, front.node, front.spec.record, files)
