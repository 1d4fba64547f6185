"""What comes before a start: comparing with what runs, checks, hooks and staging."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import replace

from launcher.errors import ClusterFailure, Finding
from launcher.operations.cluster.containers import claim_lost
from launcher.operations.cluster.requirements import check_requirements
from launcher.operations.cluster.survey import survey_cluster
from launcher.operations.context import Context
from launcher.operations.events import Step, Timing
from launcher.operations.running.status import examine
from launcher.operations.serving.hooks import run_hooks
from launcher.operations.serving.request import (
    Request,
    findings_on_lost_nodes,
    plan_on,
    redactor_of,
)
from launcher.planning.checks.launch import CURABLE, check_launch
from launcher.planning.cluster.survey import Survey
from launcher.planning.hostlist import fold
from launcher.planning.layout.hooks import HookRun, plan_hooks
from launcher.planning.layout.placement import NoRoom
from launcher.planning.layout.rollout import Rollout, plan_rollout
from launcher.planning.running.deployments import Launch
from launcher.planning.running.health import Verdict
from launcher.planning.staging.needs import Needs, model_drift, needs_of, obstacles

_CHECKING = "planning and checking"


async def prepare(context: Context, request: Request, survey: Survey) -> "Preparation":
    """Does all that can be done while the old deployment still serves."""
    preparation = Preparation(context, request, survey)
    await preparation.run()
    return preparation


class Preparation:
    """Hooks and staging change the nodes, so after each the survey and the plan are made anew."""

    # Each comparison with the nodes renews these.
    rollout: Rollout
    _needs: Needs

    def __init__(self, context: Context, request: Request, survey: Survey) -> None:
        self._context, self._request, self._intent = context, request, request.intent
        self.survey, self.plan = survey, plan_on(request, survey)
        self._verdicts: dict[str, Verdict] = {}  # by the id of a group's head
        self._hooks_ran = False

    async def run(self) -> None:
        self._context.emit(Timing(_CHECKING))
        await self._compare()
        self._refuse_obstacles()
        if not (self.rollout.waves or self._needs):
            return
        self._check(self.survey)
        if self._pending_hooks() and not self.rollout.replaced:
            recipe_files = replace(self._needs, images=[], stock=None)
            await self._stage(recipe_files)  # hooks use them
            await self._run_hooks()
            await self._plan_again()
        if needs := self._within_reach(self._needs):
            await self._stage(needs)
            await self._plan_again()
        self._enforce(await check_requirements(self._context, self.rollout.starting))

    async def run_deferred_hooks(self) -> None:
        """On a replacement, the hooks wait until the old containers have stopped."""
        if self._pending_hooks():
            await self._run_hooks()
            self._check(await self._look_again())

    def verdict_on(self, kept: Launch) -> Verdict:
        return self._verdicts[kept.containers[0].id]

    @property
    def redact(self) -> Callable[[str], str]:
        return redactor_of(self.plan, self.survey)

    async def _compare(self) -> None:
        """A group that matches the plan is kept only if it works, or is still loading."""
        matching = plan_rollout(self.plan, self.survey).kept
        unasked = [launch for launch in matching if launch.containers[0].id not in self._verdicts]
        verdicts = await asyncio.gather(
            *(examine(self._context, launch, self.survey.nodes, {}) for launch in unasked)
        )
        for launch, verdict in zip(unasked, verdicts, strict=True):
            self._verdicts[launch.containers[0].id] = verdict
            if verdict.finding and verdict.state == "unknown":
                raise ClusterFailure(verdict.finding)
            if verdict.finding:
                self._context.emit(Step(f"{verdict.finding.message}; restarting it"))
        broken = [x.record.slot for x in matching if self.verdict_on(x).state == "failed"]
        self.rollout = plan_rollout(self.plan, self.survey, broken)
        self._needs = needs_of(self._intent, self.survey, self.plan.runs)

    def _refuse_obstacles(self) -> None:
        intent, needs = self._intent, self._needs
        self._enforce([*obstacles(intent, self.survey, needs), *model_drift(intent, needs)])

    async def _plan_again(self) -> None:
        """On the same nodes, since those are the ones that were prepared."""
        self._context.emit(Timing(_CHECKING))
        self.survey = await self._look_again()
        prepared = {node.name for node in self.plan.nodes}
        try:
            self.plan = plan_on(self._request, self.survey, prepared)
        except NoRoom as refusal:
            if any(finding.code != "no-room" for finding in refusal.findings):
                raise
            raise ClusterFailure(claim_lost(f"GPUs on {fold(sorted(prepared))}")) from None
        await self._compare()
        self._refuse_obstacles()
        self._check(self.survey)

    async def _look_again(self) -> Survey:
        cluster, lost = self.survey.cluster, self.survey.problems
        return await survey_cluster(self._context, cluster, self._intent.interest, lost)

    def _check(self, survey: Survey) -> None:
        if lost := [survey.problems[n.name] for n in self.plan.nodes if n.name in survey.problems]:
            raise ClusterFailure(*lost)
        findings = findings_on_lost_nodes(self._request, survey)
        findings += check_launch(self._intent, self.plan, self.rollout.starting, survey)
        left_to_hooks = CURABLE if self._pending_hooks() else ()
        self._enforce(finding for finding in findings if finding.code not in left_to_hooks)

    def _enforce(self, findings: Iterable[Finding]) -> None:
        self._context.enforce(findings, force=self._request.force)

    def _pending_hooks(self) -> list[HookRun]:
        starting = [] if self._hooks_ran else self.rollout.starting
        return plan_hooks(self._context.inventory, self.plan.cluster, self._intent, starting)

    async def _run_hooks(self) -> None:
        await run_hooks(self._context, self._pending_hooks(), self.redact)
        self._hooks_ran = True

    def _within_reach(self, needs: Needs) -> Needs:
        """A model's path that exists nowhere cannot be copied: a hook has to make it."""
        nowhere = any(self._intent.model in f.missing_paths for f in self.survey.facts.values())
        return replace(needs, stock=None) if nowhere else needs

    async def _stage(self, needs: Needs) -> None:
        if needs:
            from launcher.operations.staging.stage import stage  # a warm start has no use for it

            self._context.emit(Timing("staging"))
            await stage(self._context, self._intent, self.survey, needs, model=bool(needs.model))
