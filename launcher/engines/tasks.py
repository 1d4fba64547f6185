"""What a model is served for, by the signs that the engines themselves go by."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

from launcher.engines.flags import flag_value, has_flag

Task = Literal["generate", "embed", "rerank"]

_ENCODERS = ("Model", "ForMaskedLM", "Embedding", "ForRetrieval")
_GENERATORS = ("LMHeadModel", "ChatModel", "ChatGLMModel")


def task_of(args: Sequence[str], config: Mapping[str, Any], files: Collection[str]) -> Task:
    """`config` is the model's config.json, and `files` are the names beside it."""
    listed = config.get("architectures")
    architecture = str(listed[0]) if listed and isinstance(listed, list) else ""
    asked = {flag_value(args, flag) for flag in ("--runner", "--convert", "--task")}
    if "generate" in asked:
        return "generate"
    overrides = flag_value(args, "--hf-overrides", "--json-model-override-args") or ""
    if asked & {"classify", "score"} or "ForSequenceClassification" in architecture + overrides:
        return "rerank"
    encoder = architecture.endswith(_ENCODERS) and not architecture.endswith(_GENERATORS)
    pools = bool(asked & {"pooling", "embed"}) or has_flag(args, "--is-embedding")
    return "embed" if pools or encoder or "modules.json" in files else "generate"
