"""Text that came from a user or a node, made fit for a terminal."""

import os
import re
import sys
from collections.abc import Iterator, Sequence

_ESCAPE_SEQUENCE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\))")
_INDENT = "    "
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

Styled = tuple[str, str]  # a text, and its style


def plain(text: str) -> str:
    """Drops colours and titles, and spells out any other control character."""
    if text.isprintable():
        return text
    text = _ESCAPE_SEQUENCE.sub("", text).replace("\r\n", "\n")
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[" ".join(plain(cell).split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    return "\n".join(lines)


def duration(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes}:{rest:02}"


def discard_output() -> None:
    """For when the reader has gone. Python would complain of the unwritten rest as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def wrapped(parts: Sequence[Styled], width: int) -> Iterator[Styled]:
    """Later lines are indented. What is in backticks may be pasted, so it stays on one."""
    column = 0
    for text, style in parts:
        for word in re.findall(r" *(?:`[^`]*`|[^ ])+| +", text):
            if word[0] == " " and column > len(_INDENT) and column + len(word) > width:
                word = f"\n{_INDENT}{word.lstrip()}"
            column = len(word.rpartition("\n")[2]) + (0 if "\n" in word else column)
            yield word, style
