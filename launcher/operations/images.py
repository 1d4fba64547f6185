"""Making sure that each node has the image that it needs, and that the image will do."""

from collections.abc import Sequence

from launcher.config.cluster import Node
from launcher.engines.engine import Requirement
from launcher.errors import ClusterFailure, Finding, error
from launcher.node import docker
from launcher.operations.context import Context
from launcher.operations.events import Progress
from launcher.planning.intent import Intent
from launcher.planning.plan import Group
from launcher.planning.survey import Survey
from launcher.transport.fanout import each, every


async def pull_missing(
    context: Context, intent: Intent, groups: Sequence[Group], survey: Survey
) -> bool:
    """Returns whether anything was pulled."""
    wanted = {(c.node.name, c.spec.image) for group in groups for c in group.containers}
    missing = sorted(pair for pair in wanted if pair[1] not in survey.facts[pair[0]].images)

    async def pull(pair: tuple[str, str]) -> None:
        node, image = pair
        context.emit(Progress(f"{node} ({image})", "pulling"))
        reply = await context.fleet.run(survey.nodes[node], docker.pull(image))
        if not reply.ok:
            raise ClusterFailure(docker.failure(node, f"pull {image}", reply))
        context.emit(Progress(f"{node} ({image})", "pulled", finished=True))

    await every(missing, pull)
    return bool(missing)


async def check_requirements(context: Context, groups: Sequence[Group]) -> list[Finding]:
    """Each image is asked once for each thing."""
    questions: dict[tuple[str, Requirement], Node] = {
        (container.spec.image, requirement): container.node
        for group in groups
        for container in reversed(group.containers)
        for requirement in group.requirements
    }

    async def ask(question: tuple[str, Requirement]) -> None:
        (image, requirement), node = question, questions[question]
        reply = await context.fleet.run(node, docker.test_image(image, requirement.test))
        if reply.exit_code == docker.DAEMON_ERROR:
            raise ClusterFailure(docker.failure(node.name, f"run {image}", reply))
        if not reply.ok:
            message = f"the image {image} lacks {requirement.what}"
            raise ClusterFailure(
                error("image-incomplete", message, requirement.fix, node=node.name)
            )

    failures = [result for result in await each(questions, ask) if result]
    return [finding for failure in failures for finding in failure.findings]
