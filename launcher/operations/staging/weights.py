"""Verifying what the nodes have of a model, and bringing the rest from the nearest source."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from launcher.errors import ClusterFailure, Finding, error, info, warning
from launcher.operations.context import Context
from launcher.operations.staging.courier import Courier, Fault
from launcher.operations.staging.depots import Depots
from launcher.operations.staging.edition import Edition
from launcher.operations.staging.file_copy import FileCopy, file_by_file
from launcher.operations.staging.images import ImageSupply
from launcher.operations.staging.meter import metered
from launcher.planning.cluster.network import choose_network
from launcher.planning.cluster.survey import Survey
from launcher.planning.hostlist import fold
from launcher.planning.recipe.intent import Intent
from launcher.planning.staging.images import PinnedImage
from launcher.planning.staging.manifest import Entry, Held, agree, chain
from launcher.planning.staging.models import different_model
from launcher.planning.staging.needs import drift
from launcher.planning.staging.selection import is_locked, loaded_files
from launcher.planning.wording import amount
from launcher.transport.fanout import every

_DOWNLOADERS_TRIED = 3


@dataclass
class Delivery:
    context: Context
    intent: Intent
    survey: Survey
    depots: Depots
    edition: Edition
    images: ImageSupply
    loaders: Mapping[str, PinnedImage]
    with_weights: bool  # a lock needs only the small files
    moved: dict[str, int] = field(default_factory=dict)  # bytes, by node
    _targets: list[Courier] = field(default_factory=list)
    _holdings: dict[Courier, dict[str, Held]] = field(default_factory=dict)

    async def run(self) -> None:
        images = {node: image.name for node, image in self.loaders.items()}
        self._targets = await self.depots.on_nodes(images, receive=True)
        if sharing := self.loaders.keys() - {courier.node for courier in self._targets}:
            message = f"{fold(sorted(sharing))} read the model from another node's disk: no copy"
            self.context.emit(info("cache-shared", message))
        await self.edition.settle_on(self._targets)
        if not self.with_weights:
            self.edition.names = list(filter(is_locked, self.edition.names))
        await self._take_inventory(self._targets, self.edition.names)
        await self._find_sources()
        self._refuse_other_models()
        await self._copy()
        await every(self._holdings, self._finish)

    @property
    def _manifest(self) -> dict[str, Entry]:
        locked = self.intent.locked_model
        hashes = {file.name: file.sha256 for file in locked.files} if locked else {}
        sound = agree(self.edition.names, self._holdings.values(), hashes)
        return sound | {n: e for n, e in self.edition.published.items() if n in self.edition.names}

    @property
    def _unsourced(self) -> list[str]:
        held = {(n, d) for h in self._holdings.values() for n, f in h.items() for d in f.digests}
        sourced = {name for name, entry in self._manifest.items() if (name, entry.digest) in held}
        return [name for name in self.edition.names if name not in sourced]

    async def _take_inventory(self, couriers: Sequence[Courier], names: Sequence[str]) -> None:
        async def take(courier: Courier) -> dict[str, Held]:
            files = await courier.call("inventory", names=names)
            return {name: Held(*file) for name, file in files.items()}

        await self.depots.select(couriers, self.edition.commit)
        copies = self.edition.stock.copies
        sizes = [copies[c.node].sizes for c in couriers if c.node in copies]
        total = sum(each.get(name, 0) for each in sizes for name in names)
        subject = f"verifying {self.intent.model} on {fold(c.node for c in couriers)}"
        async with metered(
            self.context, subject, total, lambda: sum(c.progress for c in couriers), quiet=True
        ):
            self._holdings |= zip(couriers, await every(couriers, take), strict=True)

    async def _find_sources(self) -> None:
        """Other nodes, then the hub from a node, then this machine, then the hub from here."""
        for node, copy in self.edition.stock.copies.items():
            if node not in self.loaders and copy.sizes.keys() & self._unsourced:
                image = next(iter(self.loaders.values()))
                await self.images.bring(image, [node])
                couriers = await self.depots.on_nodes({node: image.name}, receive=False)
                await self._take_inventory(couriers, self._unsourced)
        for courier in self._targets[:_DOWNLOADERS_TRIED]:
            await self._download(courier)
        if self._unsourced:
            await self._take_inventory([operator := await self.depots.operator()], self._unsourced)
            await self._download(operator)
        if self._unsourced:
            self._refuse_drift()
            raise self.edition.why_not(self._unsourced)

    async def _download(self, courier: Courier) -> None:
        if not (self._unsourced and await self.edition.can_download(courier, self._unsourced)):
            return
        await self._expect(self._targets)  # which also takes over files of other commits
        await self._take_inventory(self._targets, self.edition.names)
        unsourced = set(self._unsourced)
        manifest = {name: entry for name, entry in self._manifest.items() if name in unsourced}
        names = (await self._expect([courier], manifest))[courier]
        total = sum(manifest[name].size for name in names)

        async def download(name: str) -> None:
            await courier.call("download", model=self.intent.model, name=name)

        subject = f"downloading {self.intent.model} on {courier.node}"
        try:
            if names:
                async with metered(self.context, subject, total, lambda: courier.progress):
                    await file_by_file(names, manifest, download)
                self._count(courier, total)
        except Fault as fault:
            if fault.kind in ("full", "other"):
                raise
            self.edition.faults.append(fault)
        await self._take_inventory([courier], self.edition.names)

    async def _expect(
        self, targets: Sequence[Courier], manifest: Mapping[str, Entry] | None = None
    ) -> dict[Courier, dict[str, int]]:
        """How many bytes each still needs of each file. Stops here if they would not fit."""
        files = self._manifest if manifest is None else manifest

        async def expect(courier: Courier) -> dict[str, int]:
            for name, held in self._holdings[courier].items():
                if name in files and files[name].digest not in held.digests and self.edition.commit:
                    self.context.emit(_replacing(courier.node, name, self.intent))
            state = await courier.call("expect", files=files, receive=True)
            if (needed := sum(state["lacking"].values())) > state["free"]:
                raise ClusterFailure(_no_room(courier.node, needed, state["free"], self.intent))
            courier.progress = 0
            return dict(state["lacking"])

        return dict(zip(targets, await every(targets, expect), strict=True))

    async def _copy(self) -> None:
        manifest, lacking = self._manifest, await self._expect(self._targets)
        for source in self._holdings.keys() - lacking.keys():
            theirs = {name: manifest[name] for name in self._holdings[source] if name in manifest}
            await source.call("expect", files=theirs, receive=False)
        held = {
            courier: [n for n, file in files.items() if manifest[n].digest in file.digests]
            for courier, files in self._holdings.items()
        }
        if not (ways := chain(held, lacking)):
            return
        nodes = [self.survey.nodes[c.node] for c in held if c.node in self.survey.facts]
        links = choose_network(nodes, self.survey, loopback=False).links
        addresses = {c: links[c.node].address for c in held if c.node in links}
        sources = {c.node: None for way in ways.values() for c in way.values() if c not in ways}
        totals = {target: sum(lacking[target].values()) for target in ways}
        most = max(totals.values())
        origin = f" from {fold(sources)}" if sources else ""
        subject = f"copying {self.intent.model}{origin} to {fold(c.node for c in ways)}"
        async with metered(
            self.context, subject, most, lambda: most - max(totals[c] - c.progress for c in ways)
        ):
            await FileCopy(self.context, manifest, addresses).run(ways)
        for target, total in totals.items():
            self._count(target, total)

    async def _finish(self, courier: Courier) -> None:
        facts = self.survey.facts.get(courier.node)
        evict = bool(facts and facts.unified_memory)
        pinned = self.intent.pinned_commit
        ref = f"pinned/{pinned}" if pinned else self.intent.revision or "main"
        await courier.call("finish", ref=ref, evict=evict)
        if evict and courier.node in self.moved:
            message = (
                "its GPU shares the host's memory, so the copy was evicted from the page cache"
            )
            self.context.emit(info("page-cache-evicted", message, node=courier.node))

    def _count(self, courier: Courier, size: int) -> None:
        self.moved[courier.node] = self.moved.get(courier.node, 0) + size

    def _refuse_other_models(self) -> None:
        if self.edition.commit:
            return
        manifest = self._manifest
        for name in loaded_files(manifest, self.intent.pools[0].head.args):
            copies = {c.node: h[name] for c, h in self._holdings.items() if name in h}
            right = [node for node, file in copies.items() if manifest[name].digest in file.digests]
            if wrong := [
                node for node, file in copies.items() if node not in right and not file.short
            ]:
                describe = partial(different_model, self.intent, other=right[0], name=name)
                raise ClusterFailure(*map(describe, wrong))

    def _refuse_drift(self) -> None:
        locked = self.intent.locked_model
        drifted = [
            drift(self.intent, courier.node, file.name)
            for file in (locked.files if locked else ())
            for courier in self._targets
            if file.name in self._unsourced and file.name in self._holdings[courier]
        ]
        if drifted:
            raise ClusterFailure(*drifted)


def _replacing(node: str, name: str, intent: Intent) -> Finding:
    message = f"{name} of {intent.model} is damaged or was edited, and is replaced"
    return warning("cache-file-wrong", message, node=node)


def _no_room(node: str, needed: int, free: int, intent: Intent) -> Finding:
    return error(
        "no-disk-space",
        f"{intent.model} needs {amount(needed)} more, and the disk has {amount(free)} free",
        "free some space there" + ", or set hf_cache_dir" * (intent.model_source == "hub"),
        node=node,
    )
