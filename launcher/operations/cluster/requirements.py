"""Whether an image holds what its group needs."""

from collections.abc import Sequence

from launcher.config.cluster import Node
from launcher.engines.engine import Requirement
from launcher.errors import ClusterFailure, Finding, error
from launcher.node import docker, docker_errors
from launcher.operations.context import Context
from launcher.planning.layout.plan import Group
from launcher.transport.fanout import each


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
            raise ClusterFailure(docker_errors.failure(node.name, f"run {image}", reply))
        if not reply.ok:
            message = f"the image {image} lacks {requirement.what}"
            raise ClusterFailure(
                error("image-incomplete", message, requirement.fix, node=node.name)
            )

    failures = [result for result in await each(questions, ask) if result]
    return [finding for failure in failures for finding in failure.findings]
