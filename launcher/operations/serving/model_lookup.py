"""A model's config.json and file sizes, without its weights."""

import json
import logging
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from launcher.errors import BadInput, error
from launcher.node.facts import ModelFiles

_HUB_SECONDS = 10
_WEIGHTS = (".safetensors", ".bin", ".pt")


def is_whole(files: ModelFiles) -> bool:
    """Half a download would pass for a model of half the size."""
    weights = [name for name in files.sizes if name.endswith(_WEIGHTS)]
    totals = [int(match[1]) for name in weights if (match := re.search(r"-of-(\d+)", name))]
    return bool(files.config and weights) and len(totals) >= max(totals, default=0)


def in_own_cache(model: str, revision: str | None) -> ModelFiles | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(model, "config.json", revision=revision)
        if not isinstance(config, str):
            return None
        folder = Path(config).parent
        sizes = {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}
        files = ModelFiles(str(folder), sizes, _config(config))
    except (OSError, ValueError):
        return None
    return files if is_whole(files) else None


def on_the_hub(model: str, revision: str | None) -> ModelFiles | None:
    """None when the hub does not answer: the nodes may still reach it."""
    from huggingface_hub import errors, hf_hub_download, model_info, utils

    logging.getLogger("huggingface_hub").setLevel(logging.CRITICAL)
    utils.disable_progress_bars()  # type: ignore[attr-defined]
    try:
        listed = model_info(model, revision=revision, files_metadata=True, timeout=_HUB_SECONDS)
        sizes = {f.rfilename: f.size or 0 for f in listed.siblings or () if "/" not in f.rfilename}
        sizes |= _sizes_one_by_one(model, listed.sha, [n for n in sizes if not sizes[n]])
        if "config.json" not in sizes:
            return ModelFiles("", sizes, {})
        # In this machine's cache, the one file would look like a download that was cut short.
        with tempfile.TemporaryDirectory() as cache:
            config = hf_hub_download(model, "config.json", revision=listed.sha, cache_dir=cache)
            return ModelFiles("", sizes, _config(config))
    except errors.GatedRepoError:
        fix = "accept its terms on its page on the hub, and export HF_TOKEN"
        raise BadInput(error("model-gated", f"{model} is gated", fix)) from None
    except errors.RevisionNotFoundError:
        message = f"{model} has no revision {revision}"
        raise BadInput(error("revision-unknown", message, "give a branch, tag or commit")) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        message = f"{model} is neither a path here nor a model that Hugging Face shows you"
        fix = "check its spelling; for a private model, export HF_TOKEN"
        raise BadInput(error("model-unknown", message, fix)) from None
    except Exception:  # each major version of the library has another HTTP client's errors
        return None


def _sizes_one_by_one(model: str, commit: str | None, names: list[str]) -> dict[str, int]:
    """Some mirrors list files without their sizes."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    def size(name: str) -> int:
        return get_hf_file_metadata(hf_hub_url(model, name, revision=commit)).size or 0

    weights = [name for name in names if name.endswith(_WEIGHTS)]
    with ThreadPoolExecutor(8) as pool:
        return dict(zip(weights, pool.map(size, weights), strict=True))


def _config(path: str) -> dict[str, Any]:
    config = json.loads(Path(path).read_bytes())
    return config if isinstance(config, dict) else {}
