"""Reading a recipe's secrets on the operator's machine."""

import os
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

from launcher.config.loaded import LoadedRecipe
from launcher.errors import BadInput, Finding, error, errors_in
from launcher.planning.recipe.intent import Intent
from launcher.planning.recipe.secrets import Secrets, from_file, read_secrets


def load_secrets(intent: Intent) -> Secrets:
    secrets = replace(read_secrets(intent, os.environ), fresh_token=os.urandom(32).hex())
    if not (tls := intent.recipe.tls):
        return secrets
    findings = review_tls(intent.loaded)
    if errors_in(findings):
        raise BadInput(*findings)
    cert, key = (from_file(str(path), _read(path)) for path in (tls.cert, tls.key))
    return replace(secrets, tls=(cert, key), findings=(*secrets.findings, *findings))


def review_tls(loaded: LoadedRecipe) -> list[Finding]:
    if not (tls := loaded.recipe.tls):
        return []
    # Slow to import, and only a recipe with [tls] needs it.
    from launcher.planning.recipe.certificates import check_tls

    try:
        cert, key, ca = _read(tls.cert), _read(tls.key), _read(tls.ca) if tls.ca else None
    except OSError as problem:
        message = f"{problem.filename} cannot be read: {(problem.strerror or '').lower()}"
        fix = "point cert, key and ca at PEM files on this machine"
        return [error("tls-unreadable", message, fix, where=loaded.where("tls"))]
    return list(check_tls(loaded, cert, key, ca, datetime.now(timezone.utc)))


def _read(path: Path) -> str:
    """PEM is ASCII; what else a file holds is a comment."""
    return path.read_text(encoding="ascii", errors="ignore")
