"""Which commit and which files are wanted: settled before anything large moves."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from launcher.errors import ClusterFailure, error
from launcher.node.facts import ModelFiles
from launcher.node.probe import repository_folder
from launcher.operations.staging import hub
from launcher.operations.staging.courier import Courier, Fault
from launcher.operations.staging.depots import Depots
from launcher.planning.recipe.intent import Intent
from launcher.planning.staging.manifest import Entry, is_digest
from launcher.planning.staging.models import Stock, stock_of

_NODES_ASKED = 3


@dataclass
class Edition:
    """The nodes are asked first, then this machine's cache, and only then the hub."""

    intent: Intent
    depots: Depots
    stock: Stock
    published: dict[str, Entry] = field(default_factory=dict)  # what the hub said
    faults: list[Fault] = field(default_factory=list)  # of those that could not reach it
    refusal: ClusterFailure | None = None
    commit: str | None = None
    names: Sequence[str] = ()  # empty until it is settled

    async def settle_here(self) -> None:
        """Leaves it open if only a node might reach the hub."""
        stock = self.stock if not self.stock.gaps else await self._with_operator()
        self.commit = self.stock.commit
        if not stock.gaps:
            self.commit, self.names = stock.commit, list(stock.sizes)
            if self.intent.model_source == "path":  # a folder is copied whole
                self.names = sorted({n for copy in stock.copies.values() for n in copy.sizes})
        elif self.intent.model_source == "path" or self.intent.recipe.offline:
            raise _nowhere(self.intent, stock.gaps)
        else:
            await self._look_up(await self.depots.operator())

    async def settle_on(self, couriers: Sequence[Courier]) -> None:
        for courier in couriers[:_NODES_ASKED]:
            if not self.names:
                await self._look_up(courier)
        if not self.names:
            raise self.why_not(self.stock.gaps)

    async def can_download(self, courier: Courier, names: Sequence[str]) -> bool:
        if not self.commit or self.intent.recipe.offline:
            return False
        try:
            # Where the hub has answered already, one file shows that this courier reaches it too.
            asked = [name for name in names if name not in self.published] or names[:1]
            await self.depots.admit_to_hub(courier)
            self.published |= await hub.published(courier, self.intent, self.commit, asked)
        except Fault as fault:
            self.faults.append(fault)
            return False
        except ClusterFailure as refusal:  # this machine's cache may have the files all the same
            self.refusal = refusal
            return False
        return True

    def why_not(self, names: Sequence[str]) -> ClusterFailure:
        """For files that no source gave."""
        if self.faults and not self.refusal:
            return ClusterFailure(hub.no_route(self.intent, names, self.faults))
        return self.refusal or _nowhere(self.intent, names)

    async def _look_up(self, courier: Courier) -> None:
        try:
            await self.depots.admit_to_hub(courier)
            self.commit, self.published = await hub.look_up(courier, self.intent, self.commit)
        except Fault as fault:
            self.faults.append(fault)
        else:
            self.names = list(self.published)

    async def _with_operator(self) -> Stock:
        commit = self.stock.commit
        if self.intent.model_source == "hub" and not (commit := commit or self._operators_commit()):
            return self.stock
        await self.depots.select([operator := await self.depots.operator()], commit)
        found = await operator.call("listing", only=self.depots.file)
        if not found["sizes"]:
            return self.stock
        copy = ModelFiles("", found["sizes"], {}, {*found["shards"]}, {*found["short"]})
        return stock_of(self.intent, commit, {**self.stock.copies, operator.node: copy})

    def _operators_commit(self) -> str | None:
        repository = Path(hub.operator_cache(), repository_folder(self.intent.model or ""))
        with contextlib.suppress(OSError, UnicodeError):
            commit = (repository / "refs" / (self.intent.revision or "main")).read_text().strip()
            return commit if is_digest(commit) else None
        return None


def _nowhere(intent: Intent, what: Sequence[str]) -> ClusterFailure:
    """For files that nothing may or can download."""
    lack = f"neither a node nor this machine has {', '.join(what)} of {intent.model}"
    if intent.model_source == "path":
        fix = "put the whole model at that path on one node, or correct model"
        return ClusterFailure(error("model-unavailable", lack, fix))
    fix = "put the model in the cache of one node or of this machine, or turn offline off"
    return ClusterFailure(error("offline-missing", f"{lack}, and nothing may be downloaded", fix))
