"""Why the hub will not give a model."""

from launcher.errors import Finding, error
from launcher.planning.recipe.intent import Intent

_LOG_IN = "export HF_TOKEN or run `hf auth login`"


def hub_refusal(intent: Intent, kind: str) -> Finding | None:
    """None for a kind of fault that another try, or another machine, may get past."""
    model, where = intent.model, intent.loaded.where
    if kind == "gated":
        message = f"{model} is gated, and you have no token that it accepts"
        fix = f"accept its terms on its page on the hub, then {_LOG_IN}"
        return error("model-gated", message, fix, where=where("model"))
    if kind in ("unknown", "login"):
        message = f"the hub has no model {model}, or none that you may see"
        fix = f"check the spelling; for a private model, {_LOG_IN}"
        return error("model-unknown", message, fix, where=where("model"))
    if kind == "revision":
        message = f"{model} has no revision {intent.pinned_commit or intent.revision or 'main'}"
        fix = "use a branch, tag or commit from its page on the hub"
        return error("revision-unknown", message, fix, where=where("revision"))
    return None
