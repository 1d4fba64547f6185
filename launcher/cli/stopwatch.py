"""Where a command's time went."""

import time
from collections import defaultdict

from launcher.cli.text import table


class Stopwatch:
    """Stages follow one another without gaps. One that recurs is added up."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        # No portable clock tells when a process began, and until now it has only computed.
        self._stage, self._since = "loading the launcher", time.monotonic() - time.process_time()

    def begin(self, stage: str) -> None:
        now = time.monotonic()
        self._seconds[self._stage] += now - self._since
        self._stage, self._since = stage, now

    def read(self) -> dict[str, float]:
        self.begin(self._stage)
        return {stage: round(seconds, 3) for stage, seconds in self._seconds.items()}


def timings_table(timings: dict[str, float]) -> str:
    rows = [*timings.items(), ("total", sum(timings.values()))]
    width = len(f"{rows[-1][1]:.2f}")
    return table([(stage, f"{seconds:{width}.2f} s") for stage, seconds in rows])
