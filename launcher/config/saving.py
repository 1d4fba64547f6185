"""Writing over a file without ever losing it."""

import os
from pathlib import Path


def replace_file(path: Path, text: str) -> None:
    """A reader, a kill or a full disk finds the old text or the new. A link stays a link."""
    real = Path(os.path.realpath(path))
    draft = real.with_name(f".{real.name}.{os.getpid()}")
    try:
        with draft.open("w", encoding="utf-8", errors="replace", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(real)
    finally:
        draft.unlink(missing_ok=True)
