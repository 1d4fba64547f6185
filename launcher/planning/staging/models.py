"""The one version of a model that every rank loads, and which nodes hold what of it."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from launcher.errors import Finding, error
from launcher.node.facts import ModelFiles
from launcher.node.paths import HF_HUB_CACHE
from launcher.node.probe import repository_folder
from launcher.planning.cluster.survey import Survey
from launcher.planning.recipe.intent import Intent
from launcher.planning.staging.selection import (
    is_weights,
    loaded_files,
    missing_parts,
    missing_shards,
)

REVISION = "LAUNCHER_MODEL_REVISION"  # in the engines' environment: what the recipe asked for


@dataclass(frozen=True)
class Stock:
    """One version of the model, as far as a probe can tell."""

    commit: str | None  # None for a path, and until the hub has been asked
    copies: Mapping[str, ModelFiles]  # by node
    sizes: Mapping[str, int]  # of the files that the engine loads and some node has whole
    gaps: Sequence[str]  # words to follow "no node has"

    def lacking(self, node: str) -> list[str]:
        held = self.copies[node].sizes if node in self.copies else {}
        return [name for name, size in self.sizes.items() if held.get(name) != size]

    @property
    def sample(self) -> str:
        """Stands for a path's content, as a commit does for a snapshot's."""
        samples = {n: s for copy in self.copies.values() for n, s in copy.samples.items()}
        listing = [(name, size, samples.get(name)) for name, size in sorted(self.sizes.items())]
        return hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:40]


def take_stock(intent: Intent, survey: Survey, nodes: Sequence[str]) -> Stock | None:
    """`nodes` will load the model, so their word counts first. None if it is not ours to stage."""
    if not intent.model_source:
        return None
    facts = {name: survey.facts[name] for name in (*nodes, *survey.facts)}
    if intent.model_source == "path":
        return _stock_at_path(intent, {n: f.model for n, f in facts.items() if f.model}, nodes)

    def at(commit: str | None) -> Stock:
        copies = {
            n: f.snapshots[commit] for n, f in facts.items() if commit and commit in f.snapshots
        }
        return stock_of(intent, commit, copies)

    revision = intent.revision or "main"
    if pinned := intent.pinned_commit or _running_commit(intent, survey):
        return at(pinned)
    named = dict.fromkeys(f.refs[revision] for f in facts.values() if revision in f.refs)
    taken = {commit for f in facts.values() for commit in f.refs.values()}
    present = dict.fromkeys(commit for f in facts.values() for commit in f.snapshots)
    # A download by commit leaves no ref. What no ref claims may stand in for main.
    unnamed = [
        c for c in present if c.startswith(revision) or (revision == "main" and c not in taken)
    ]
    whole = (stock for stock in map(at, [*named, *unnamed]) if not stock.gaps)
    return next(whole, None) or at(next((commit for commit in named if commit in present), None))


def _stock_at_path(intent: Intent, copies: Mapping[str, ModelFiles], nodes: Sequence[str]) -> Stock:
    """Another node may have anything at that path. It counts only if it has the same model."""
    kept = {node: copy for node, copy in copies.items() if node in nodes}
    for node, copy in sorted(copies.items(), key=lambda pair: -len(pair[1].sizes)):
        loaded = loaded_files(copy.sizes, intent.pools[0].head.args)
        if not any(_contradicts(copy, ours, name) for ours in kept.values() for name in loaded):
            kept[node] = copy
    return stock_of(intent, None, kept)


def stock_of(intent: Intent, commit: str | None, copies: Mapping[str, ModelFiles]) -> Stock:
    args, sizes = intent.pools[0].head.args, dict[str, int]()
    names = loaded_files({name for copy in copies.values() for name in copy.sizes}, args)
    for name in names:
        whole = [c.sizes[name] for c in copies.values() if name in c.sizes and name not in c.short]
        if whole:
            sizes[name] = max(whole)
    shards = {shard for copy in copies.values() for shard in copy.shards}
    gaps = [*(name for name in names if name not in sizes), *missing_shards(names, shards, args)]
    if not copies:
        gaps = ["any file"]
    elif intent.model_source == "hub" and not gaps:
        gaps = missing_parts(names, args)
    return Stock(commit, copies, sizes, gaps)


def snapshot_path(model: str, commit: str, hub: str = HF_HUB_CACHE) -> str:
    return f"{hub}/{repository_folder(model)}/snapshots/{commit}"


def model_path(intent: Intent, stock: Stock | None) -> str | None:
    """A snapshot's path spares the engine the hub, which its node may not reach."""
    return snapshot_path(intent.model or "", stock.commit) if stock and stock.commit else None


def version_env(intent: Intent, stock: Stock | None) -> dict[str, str]:
    """Makes a deployment differ from one whose model's path has since got other content."""
    env = {"HF_HUB_OFFLINE": "1"} if intent.recipe.offline else {}
    if stock and (stock.commit or stock.sizes):
        env[REVISION] = (intent.revision or "main") if stock.commit else stock.sample
    return env


def rival_models(intent: Intent, stock: Stock, nodes: Sequence[str]) -> Iterator[Finding]:
    """Nodes whose folder holds something other than part of the fullest copy."""
    if intent.model_source != "path" or not stock.copies:
        return
    fullest = min(stock.copies, key=lambda node: (node not in nodes, len(stock.lacking(node))))
    ours = stock.copies[fullest]
    for node in nodes:
        if theirs := stock.copies.get(node):
            for name in stock.sizes:
                if _contradicts(theirs, ours, name):
                    yield different_model(intent, node, fullest, name)
                    break


def different_model(intent: Intent, node: str, other: str, name: str) -> Finding:
    return error(
        "model-differs",
        f"{intent.model} holds another model than on {other}: {name} differs",
        "move one of the two away, and it is replaced by a copy of the other",
        node=node,
    )


def _contradicts(theirs: ModelFiles, ours: ModelFiles, name: str) -> bool:
    if name not in theirs.sizes or name in (*theirs.short, *ours.short):
        return False
    if name not in ours.sizes:
        return is_weights(name) and name not in ours.shards and any(map(is_weights, ours.sizes))
    return (theirs.sizes[name], theirs.samples.get(name)) != (
        ours.sizes[name],
        ours.samples.get(name),
    )


def _running_commit(intent: Intent, survey: Survey) -> str | None:
    """A ref that somebody moves on a node must not restart a deployment."""
    path = re.compile(re.escape(snapshot_path(intent.model or "", "")) + "([0-9a-f]+)")
    for found in survey.deployment(intent.name).containers:
        if found.running and found.env.get(REVISION) == (intent.revision or "main"):
            for match in filter(None, map(path.fullmatch, found.argv)):
                return match[1]
    return None
