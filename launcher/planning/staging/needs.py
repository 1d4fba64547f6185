"""Everything that some nodes lack, and what stands in the way of bringing it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from launcher.config.lock import lock_path
from launcher.errors import Finding, error, info
from launcher.planning.cluster.survey import Survey
from launcher.planning.hostlist import fold
from launcher.planning.recipe.intent import Intent
from launcher.planning.staging.images import PinnedImage, pin_images
from launcher.planning.staging.models import Stock, rival_models, take_stock
from launcher.planning.wording import amount


class Run(NamedTuple):
    node: str
    image: str
    loads_model: bool


@dataclass(frozen=True)
class Needs:
    folder: list[str]  # the nodes that lack the recipe's files
    images: list[tuple[PinnedImage, list[str]]]  # each with the nodes that lack it
    stock: Stock | None
    loaders: Mapping[str, PinnedImage]  # the nodes that load the model, with their image
    pinned: list[PinnedImage]
    nodes: list[str]

    @property
    def model(self) -> list[str]:
        """The nodes that lack some of the model."""
        stock = self.stock
        return [node for node in self.loaders if stock and (stock.gaps or stock.lacking(node))]

    def __bool__(self) -> bool:
        return bool(self.folder or self.images or self.model)


def needs_of(intent: Intent, survey: Survey, runs: Iterable[Run]) -> Needs:
    runs = list(dict.fromkeys(runs))
    nodes = list(dict.fromkeys(run.node for run in runs))
    pinned = pin_images(intent, survey, nodes)
    by_name = {image.name: image for image in pinned.values()} | pinned
    loaders = {run.node: by_name[run.image] for run in runs if run.loads_model}
    images = []
    for image in pinned.values():
        users = dict.fromkeys(run.node for run in runs if by_name[run.image] is image)
        if lacking := [node for node in users if node in image.lacking]:
            images.append((image, lacking))
    folder = [n for n in nodes if intent.files.files and not survey.facts[n].has_recipe_folder]
    stock = take_stock(intent, survey, list(loaders))
    return Needs(folder, images, stock, loaders, list(pinned.values()), nodes)


def needs_everywhere(intent: Intent, survey: Survey, nodes: Sequence[str]) -> Needs:
    engines = [process.image for pool in intent.pools for process in (pool.head, pool.workers)]
    images = [process.image for process in intent.processes]
    return needs_of(intent, survey, (Run(n, i, i in engines) for n in nodes for i in images))


def obstacles(intent: Intent, survey: Survey, needs: Needs) -> list[Finding]:
    """What staging cannot put right."""
    findings = [*_unlocked(intent, needs), *_image_drift(intent, survey, needs)]
    if needs.stock:
        findings += rival_models(intent, needs.stock, list(needs.loaders))
    return findings


def model_drift(intent: Intent, needs: Needs) -> Iterator[Finding]:
    if not (needs.stock and (locked := intent.locked_model)):
        return
    for node in needs.loaders:
        hashes = needs.stock.copies[node].hashes if node in needs.stock.copies else {}
        for file in locked.files:
            if hashes.get(file.name, file.sha256) != file.sha256:
                yield drift(intent, node, file.name)


def drift(intent: Intent, node: str, name: str) -> Finding:
    cure = "put the locked file back" if intent.model_source == "path" else "`launcher sync` it"
    return error(
        "lock-drift",
        f"{name} of {intent.model} is not the file that {_lock(intent)} pins",
        f"{cure}, or lock the recipe again",
        node=node,
    )


def unavailable_images(needs: Needs) -> Iterator[Finding]:
    """What an offline run would have to pull."""
    wanted = [
        each for image, _ in needs.images if not image.holders for each in (image, *image.inputs)
    ]
    for name in dict.fromkeys(each.written for each in wanted if not (each.holders or each.base)):
        yield error(
            "offline-missing",
            f"no node has the image {name}, and nothing may be pulled",
            "`docker load` it on one node, or turn offline off",
        )


def forecast(intent: Intent, survey: Survey, needs: Needs) -> Iterator[Finding]:
    """What staging would refuse, and what it would do."""
    yield from obstacles(intent, survey, needs)
    yield from model_drift(intent, needs)
    if intent.recipe.offline:
        yield from unavailable_images(needs)
    yield from _steps(intent, needs)


def _steps(intent: Intent, needs: Needs) -> Iterator[Finding]:
    steps = [f"send the recipe's files to {fold(needs.folder)}"] if needs.folder else []
    for image, nodes in needs.images:
        how = "copy" if image.holders else "build" if image.base else "pull"
        steps.append(f"{how} the image {image.name} for {fold(nodes)}")
    if needs.stock and needs.model:
        most = max(
            sum(map(needs.stock.sizes.__getitem__, needs.stock.lacking(n))) for n in needs.model
        )
        how = "fetch" if needs.stock.gaps else f"copy up to {amount(most)} of"
        steps.append(f"{how} {intent.model} for {fold(needs.model)}")
    return (info("would-stage", f"serve would first {step}") for step in steps)


def _unlocked(intent: Intent, needs: Needs) -> Iterator[Finding]:
    if not intent.lock:
        return
    absent = [
        f"the image {name}" for name in intent.published_images if not intent.lock.image(name)
    ]
    if needs.stock and not intent.locked_model:
        absent.append(f"{intent.model}" + (f" at {intent.revision}" if intent.revision else ""))
    for what in absent:
        yield error(
            "lock-outdated",
            f"{_lock(intent)} does not pin {what}",
            "run `launcher lock` on the recipe again, with the same --set",
            where=intent.loaded.where(),
        )


def _image_drift(intent: Intent, survey: Survey, needs: Needs) -> Iterator[Finding]:
    for image in (each for pinned in needs.pinned for each in (pinned, *pinned.inputs)):
        for node in needs.nodes if intent.lock and intent.lock.image(image.written) else ():
            found = survey.facts[node].images.get(image.name)
            if found and found.content != image.content:
                yield error(
                    "lock-drift",
                    f"the image {image.name} is not the one that {_lock(intent)} pins",
                    "remove that tag there with `docker rmi`, or lock the recipe again",
                    node=node,
                )


def _lock(intent: Intent) -> str:
    return lock_path(intent.loaded.path).name
