"""Everything that the nodes lack, in the order in which it can be had."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from pathlib import Path, PurePosixPath

from launcher.errors import ClusterFailure
from launcher.operations.cluster.locking import Locked, deployment_lock
from launcher.operations.context import Context
from launcher.operations.events import Step
from launcher.operations.staging.depots import Depots
from launcher.operations.staging.edition import Edition
from launcher.operations.staging.folder import send_folder
from launcher.operations.staging.images import ImageSupply
from launcher.operations.staging.weights import Delivery
from launcher.planning.cluster.survey import Survey
from launcher.planning.recipe.intent import Intent
from launcher.planning.staging.needs import Needs, unavailable_images

_RETRY_SECONDS = 2


async def stage(
    context: Context,
    intent: Intent,
    survey: Survey,
    needs: Needs,
    *,
    model: bool,
    weights: bool = True,
) -> Mapping[str, int]:
    """`model` has its files verified and completed. Returns the bytes of it that each node got."""
    depots = Depots(context, intent, survey, _single_file(intent, survey, needs))
    edition = Edition(intent, depots, needs.stock) if needs.stock and model else None
    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(depots.opened())
        missing = list(unavailable_images(needs)) if intent.recipe.offline else []
        try:
            if edition:  # before any image, so that a wrong name is told in seconds
                await edition.settle_here()
        except ClusterFailure as failure:
            missing += failure.findings
        if missing:
            raise ClusterFailure(*missing)

        if needs.folder:
            await send_folder(context, intent, survey, needs.folder)
        images = ImageSupply(context, intent, survey)
        for image, nodes in needs.images:
            await images.bring(image, nodes)
        if not edition:
            return {}
        delivery = Delivery(
            context, intent, survey, depots, edition, images, needs.loaders, weights
        )
        await stack.enter_async_context(_alone_with_model(context, intent, survey, needs))
        await delivery.run()
        return delivery.moved


@contextlib.asynccontextmanager
async def _alone_with_model(
    context: Context, intent: Intent, survey: Survey, needs: Needs
) -> AsyncIterator[None]:
    """Two deployments of one model would write the same files. The second waits, and finds them."""
    nodes, told = [survey.nodes[name] for name in needs.loaders], False
    async with contextlib.AsyncExitStack() as stack:
        while True:
            try:
                lock = deployment_lock(context, nodes, f"the model {intent.model}", "sync")
                await stack.enter_async_context(lock)
                break
            except Locked as locked:
                if not told:
                    context.emit(Step(f"{locked.findings[0].message}; waiting for that"))
                told = True
            await asyncio.sleep(_RETRY_SECONDS)
        yield


def _single_file(intent: Intent, survey: Survey, needs: Needs) -> str | None:
    if not (needs.stock and intent.model and intent.model_source == "path"):
        return None
    name = PurePosixPath(intent.model).name
    for node, copy in needs.stock.copies.items():
        return None if copy.folder == survey.facts[node].resolve(intent.model) else name
    return name if Path(intent.model).expanduser().is_file() else None
