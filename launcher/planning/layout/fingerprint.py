"""A digest of what is served, for telling whether two results are of the same thing."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict

from launcher.engines.engine import Sizes
from launcher.node.record import Slot
from launcher.planning.recipe.intent import Intent, Process
from launcher.planning.recipe.secrets import looks_secret
from launcher.planning.staging.images import PinnedImage
from launcher.planning.staging.models import Stock


def group_fingerprint(
    intent: Intent,
    images: Mapping[str, PinnedImage],
    stock: Stock | None,
    slot: Slot,
    nodes: int,
    process: Process,
    sizes: Sizes | None,
) -> str:
    """What a group is, whatever it is called and wherever it runs."""
    parts: list[object] = [slot.role, intent.engine.name, intent.files.digest]
    processes = [process]
    if sizes:
        pool = next(pool for pool in intent.pools if pool.role == slot.role)
        if nodes > 1:
            processes.append(pool.workers)
        keys = {"entrypoint", "mounts", "docker_args", "resources"}
        version = (stock.commit or stock.sample) if stock else intent.revision
        parts += [intent.model, version, intent.backend or "mp", nodes]
        parts += [asdict(sizes), intent.recipe.model_dump(mode="json", include=keys)]
    for each in processes:
        env = {name: value for name, value in each.env.items() if not looks_secret(name)}
        parts += [images[each.image].content or each.image, each.args, env]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
