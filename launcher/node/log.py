"""Reading what `docker logs --timestamps` prints.

Docker stamps a container's stdout and stderr apart, and stores each line when its turn comes.
So a log's times run backwards now and then, and a time alone is no place in it.
"""

import bisect
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from operator import attrgetter
from typing import NamedTuple

_STAMP = re.compile(rb"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{9}Z) ")
_PART_BYTES = 16 * 1024  # Docker stores a longer line in parts, each with the line's stamp
_LATEST = timedelta(seconds=1)  # a line further behind means that the clock was set back
_HELD_BYTES = 256 * 1024
_BYTES_PER_ENTRY = 200  # besides its text


class Entry(NamedTuple):
    time: str  # sorts as text; empty if the line is Docker's own, not the container's
    text: str  # what a terminal would be left showing


def entries_in(line: bytes) -> Iterator[Entry]:
    """One, unless the other stream wrote between the parts of a long line."""
    stamp = _STAMP.match(line)
    if not stamp:
        yield Entry("", line.decode(errors="replace"))
    parts = []
    while stamp:
        following = _STAMP.search(line, stamp.end() + _PART_BYTES)
        parts.append(line[stamp.end() : following.start() if following else None])
        if not following or following[1] != stamp[1]:
            text = b"".join(parts).decode(errors="replace")
            yield Entry(stamp[1].decode(), text.rstrip("\r").rpartition("\r")[2])
            parts.clear()
        stamp = following


def entries_of(log: bytes) -> list[Entry]:
    return [entry for line in log.split(b"\n") if line for entry in entries_in(line)]


@dataclass
class Bookmark:
    """How far a log has been read, so that the next reading neither skips nor repeats."""

    _last: Entry | None = None
    _newest: str = ""
    _rereading: bool = False

    def resume(self) -> str:
        """Begins a reading. Returns its `--since`, which is empty if nothing has been read."""
        if not self._last:
            return ""
        self._rereading = True
        return (_moment(self._last) - _LATEST).isoformat() + "Z"

    def advance(self, entry: Entry) -> bool:
        """Whether the entry is new."""
        # The newest time decides as well, since Docker may have rotated the last entry away.
        if self._rereading and entry.time <= self._newest:
            self._rereading = entry != self._last
            return False
        self._last, self._newest, self._rereading = entry, max(entry.time, self._newest), False
        return True


class Sorter:
    """Puts one log in the order of its times, by holding back its last lines."""

    def __init__(self) -> None:
        self._held: deque[Entry] = deque()
        self._size = 0

    def add(self, entry: Entry) -> list[Entry]:
        """Returns the entries that are held no longer."""
        held, released = self._held, []
        if not held or entry.time >= held[-1].time:
            held.append(entry)
        elif _moment(held[-1]) - _moment(entry) <= _LATEST:
            bisect.insort(held, entry, key=attrgetter("time"))
        else:
            released = self.release_all()
            held.append(entry)
        self._size += len(entry.text) + _BYTES_PER_ENTRY
        while self._size > _HELD_BYTES:
            released.append(held.popleft())
            self._size -= len(released[-1].text) + _BYTES_PER_ENTRY
        return released

    def release_all(self) -> list[Entry]:
        released, self._size = list(self._held), 0
        self._held.clear()
        return released


def _moment(entry: Entry) -> datetime:
    return datetime.fromisoformat(entry.time[:26])  # Python stops at microseconds
