"""A digest of what is served, for telling whether two results are of the same thing."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict

from launcher.config.cluster import Node
from launcher.engines.engine import Sizes
from launcher.node.record import Slot
from launcher.planning.intent import Intent, Process
from launcher.planning.secrets import (
    looks_secret,
)
from launcher.planning.survey import Survey


def group_fingerprint(
    intent: Intent,
    survey: Survey,
    slot: Slot,
    nodes: Sequence[Node],
    process: Process,
    sizes: Sizes | None,
) -> str:
    """What a group is, whatever it is called and wherever it runs."""
    parts: list[object] = [slot[0], intent.engine.name]
    processes = [(process, nodes[0])]
    if sizes:
        pool = next(pool for pool in intent.pools if pool.role == slot[0])
        processes += [(pool.workers, node) for node in nodes[1:2]]
        keys = {"entrypoint", "mounts", "docker_args", "resources"}
        parts += [intent.model, intent.revision, intent.backend or "mp", len(nodes)]
        parts += [asdict(sizes), intent.recipe.model_dump(mode="json", include=keys)]
    for each, node in processes:
        image = survey.facts[node.name].images.get(each.image)
        env = {name: value for name, value in each.env.items() if not looks_secret(name)}
        parts += [image.content if image else each.image, each.args, env]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
