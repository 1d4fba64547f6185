"""Reading a recipe's secrets on the operator's machine."""

import os
from dataclasses import replace

from launcher.errors import BadInput, error
from launcher.planning.intent import Intent
from launcher.planning.secrets import Secrets, from_file, read_secrets


def load_secrets(intent: Intent) -> Secrets:
    secrets = replace(read_secrets(intent, os.environ), fresh_token=os.urandom(32).hex())
    if not (tls := intent.recipe.tls):
        return secrets
    try:
        cert, key = (from_file(str(path), path.read_text()) for path in (tls.cert, tls.key))
    except (OSError, UnicodeError) as problem:
        raise BadInput(
            error(
                "tls-unreadable",
                f"the TLS files cannot be read: {problem}",
                "point cert and key at PEM files on this machine",
                where=intent.loaded.where("tls"),
            )
        ) from None
    return replace(secrets, tls=(cert, key))
