"""Asking the Hugging Face hub, from wherever it can be reached."""

import asyncio
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from launcher.errors import ClusterFailure, Finding, error
from launcher.operations.staging.courier import Courier, Fault
from launcher.planning.recipe.intent import Intent
from launcher.planning.staging.manifest import Entry, is_digest
from launcher.planning.staging.refusals import hub_refusal
from launcher.planning.staging.selection import loaded_files

_PATIENCE = 45
_SETTING = re.compile(r"HF_(ENDPOINT|TOKEN|XET_\w+|HUB_DISABLE_XET|HUB_DOWNLOAD_TIMEOUT)")
_NODE_SETTING = re.compile(r"(https?|all|no)_proxy|SSL_CERT_\w+|REQUESTS_CA_BUNDLE", re.IGNORECASE)


def operator_cache() -> str:
    from huggingface_hub import constants

    return str(constants.HF_HUB_CACHE)


def hub_settings(intent: Intent, node_env: Mapping[str, str] | None) -> dict[str, str]:
    """For a node, or with None for this machine. Neither's proxy is any use to the other."""
    from huggingface_hub import get_token

    written = {**(node_env or {}), **intent.pools[0].head.env}
    settings = {k: v for k, v in {**os.environ, **written}.items() if _SETTING.fullmatch(k) and v}
    if node_env is not None:
        settings |= {k: v for k, v in written.items() if _NODE_SETTING.fullmatch(k)}
    if token := settings.get("HF_TOKEN") or get_token():
        settings["HF_TOKEN"] = token
    return settings | {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


async def look_up(
    courier: Courier, intent: Intent, commit: str | None
) -> tuple[str, dict[str, Entry]]:
    """The commit, and the files of it that the engine loads."""
    found = await _ask(courier, intent, "lookup", revision=commit or intent.revision or "main")
    names = loaded_files(found["names"], intent.pools[0].head.args)
    if not is_digest(found["commit"]) or any(PurePosixPath(name).is_absolute() for name in names):
        raise Fault(courier.node, "hub", "its answer is not that of a model")
    return found["commit"], await published(courier, intent, found["commit"], names)


async def published(
    courier: Courier, intent: Intent, commit: str, names: Sequence[str]
) -> dict[str, Entry]:
    """Only this tells whether the files may be had: anyone can list a gated model."""
    files = await _ask(courier, intent, "published", commit=commit, names=names)
    for name, (size, digest) in files.items():
        if size is None or not is_digest(digest):
            raise Fault(courier.node, "hub", f"it gives no size and hash for {name}")
    return {name: Entry(*entry) for name, entry in files.items()}


def no_route(intent: Intent, what: Sequence[str], faults: Sequence[Fault]) -> Finding:
    return error(
        "model-unavailable",
        f"no node has {', '.join(what)} of {intent.model}, and the hub cannot be reached",
        "put the model in the cache of one node or of this machine, or set HF_ENDPOINT",
        evidence={fault.node: f"{fault.node}: {fault.said}" for fault in faults}.values(),
    )


async def _ask(courier: Courier, intent: Intent, method: str, **arguments: Any) -> Any:
    """A hub that gives no answer is a Fault of the kind "hub". Its refusals are final."""
    try:
        return await asyncio.wait_for(
            courier.call(method, model=intent.model, **arguments), _PATIENCE
        )
    except asyncio.TimeoutError:
        raise Fault(courier.node, "hub", f"no answer within {_PATIENCE} s") from None
    except Fault as fault:
        if refusal := hub_refusal(intent, fault.kind):
            raise ClusterFailure(refusal) from None
        raise
