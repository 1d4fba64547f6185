"""Writing down what a recipe's names stand for on a cluster."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from launcher.config.lock import Lock, LockedFile, LockedImage, LockedModel, write_lock
from launcher.errors import ClusterFailure, error
from launcher.operations.context import Context
from launcher.operations.staging.stage import stage
from launcher.operations.staging.sync import survey_again, survey_for
from launcher.planning.cluster.survey import Survey
from launcher.planning.hostlist import fold
from launcher.planning.recipe.image_names import repository
from launcher.planning.recipe.intent import Intent
from launcher.planning.staging.images import PinnedImage
from launcher.planning.staging.needs import Needs, needs_everywhere, obstacles
from launcher.planning.staging.selection import is_locked


async def lock(
    context: Context,
    variants: Sequence[Intent],
    cluster: str | None,
    only: Sequence[str],
    *,
    keep_others: bool,
) -> tuple[Path, Lock]:
    """Pins what the nodes have now. What none has is fetched to one, less the weights."""
    old = (keep_others and variants[0].lock) or Lock()
    images = {image.name: image for image in old.images}
    models = {(model.name, model.revision): model for model in old.models}
    distinct = {(*i.published_images, i.model, i.revision): i for i in variants}
    for intent in (replace(each, lock=None) for each in distinct.values()):
        survey, nodes, left_out = await survey_for(context, intent, cluster, only)
        context.enforce(left_out, force=True)
        everywhere = needs_everywhere(intent, survey, nodes)
        context.enforce(obstacles(intent, survey, everywhere))
        node = _best_stocked(everywhere)
        needs = needs_everywhere(intent, survey, [node])
        unbuilt = [(each, [node]) for pinned in needs.pinned for each in pinned.inputs]
        needs = replace(needs, images=[*unbuilt, *needs.images])
        await stage(context, intent, survey, needs, model=True, weights=False)

        survey = await survey_again(context, intent, survey, [node])
        needs = needs_everywhere(intent, survey, [node])
        images |= {each.name: each for each in _images(needs, survey, nodes)}
        if needs.stock and intent.model:
            commit, sizes = needs.stock.commit, needs.stock.copies[node].sizes
            names = sorted(filter(is_locked, needs.stock.sizes))
            at_commit = replace(intent, revision=commit)
            facts = (await survey_again(context, at_commit, survey, [node], *names)).facts[node]
            hashes = facts.model.hashes if facts.model else {}
            files = (LockedFile(name=name, sha256=hashes[name], size=sizes[name]) for name in names)
            models[intent.model, intent.revision] = LockedModel(
                name=intent.model, revision=intent.revision, commit=commit, files=tuple(files)
            )
    pinned = Lock(images=tuple(images.values()), models=tuple(models.values()))
    return write_lock(variants[0].loaded.path, pinned), pinned


def _best_stocked(needs: Needs) -> str:
    def shortage(node: str) -> tuple[int, int]:
        files = len(needs.stock.lacking(node)) if needs.stock else 0
        return files, sum(node in lacking for _, lacking in needs.images)

    return min(needs.nodes, key=shortage)


def _images(needs: Needs, survey: Survey, nodes: Sequence[str]) -> Iterator[LockedImage]:
    """No two builds are alike, so of a built image it is what it starts from that is pinned."""
    for image in (each for p in needs.pinned for each in (p.inputs if p.base else (p,))):
        _require_agreement(image, survey, nodes)
        references = (ref for held in image.holders.values() for ref in held.digests)
        own = [ref for ref in references if repository(ref) == repository(image.written)]
        digest = next((ref.partition("@")[2] for ref in (image.written, *own) if "@" in ref), None)
        yield LockedImage(name=image.written, content=image.content or "", digest=digest)


def _require_agreement(image: PinnedImage, survey: Survey, nodes: Sequence[str]) -> None:
    others = [n for n in nodes if image.name in survey.facts[n].images and n not in image.holders]
    if others:
        raise ClusterFailure(
            error(
                "lock-ambiguous",
                f"{image.written} is one image on {fold(image.holders)}, another on {fold(others)}",
                "name a node that has the right one with --node",
            )
        )
