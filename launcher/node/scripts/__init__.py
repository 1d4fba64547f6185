"""Programs that run on a node or in a container, and are sent there as text."""

from functools import cache
from pathlib import Path


@cache
def source(name: str) -> str:
    return (Path(__file__).parent / name).read_text(encoding="utf-8")
