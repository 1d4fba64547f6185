"""What `sync` and `lock` report."""

from pathlib import Path
from typing import Any

from launcher.config.lock import Lock
from launcher.config.places import as_shown
from launcher.operations.staging.sync import Synced
from launcher.planning.hostlist import fold
from launcher.planning.recipe.intent import Intent


def synced_as_json(intent: Intent, synced: Synced) -> dict[str, Any]:
    state = synced.state
    model = state.stock and {
        "name": intent.model,
        "commit": state.stock.commit,
        "bytes": sum(state.stock.sizes.values()),
    }
    return {
        "name": intent.name,
        "cluster": synced.cluster,
        "model": model,
        "images": [{"name": image.name, "content": image.content} for image in state.pinned],
        "nodes": [{"node": n, "received_bytes": synced.copied.get(n, 0)} for n in state.nodes],
    }


def synced_as_text(intent: Intent, synced: Synced) -> str:
    state = synced.state
    parts = [image.name for image in state.pinned]
    if state.stock:
        parts.append(
            f"{intent.model}" + (f" at {state.stock.commit}" if state.stock.commit else "")
        )
    return f"{intent.name} is staged on {fold(state.nodes)}: {', '.join(parts)}"


def lock_as_text(path: Path, lock: Lock) -> str:
    lines = [f"{image.name}  {image.digest or f'content {image.content}'}" for image in lock.images]
    lines += (f"{m.name}  {m.commit or f'{len(m.files)} files'}" for m in lock.models)
    return "\n".join([*lines, f"wrote {as_shown(path)}"])
