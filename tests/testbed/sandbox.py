"""Processes and files that end with their owner, even when the owner is killed."""

import contextlib
import fcntl
import json
import os
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from .cache import CACHE

# Beside the cached images, because hard links cannot cross file systems.
RUNS = CACHE / "runs"
SCRIPTS = Path(__file__).parent / "scripts"


class Sandbox:
    """Every namespace's first process reads one pipe, and ends when its only writer closes it.

    They all share a lock on the directory, too. A janitor waits for that lock, then deletes.
    """

    def __init__(self, name):
        RUNS.mkdir(parents=True, exist_ok=True)
        _sweep_abandoned()
        self.dir = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=RUNS))
        self.cgroup = _cgroup(self.dir)
        self._lock = os.open(self.dir, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_SH)
        self._lifeline, self._hold = os.pipe()
        self._processes = []
        self._janitor = _detached(
            ["flock", self.dir, "sh", SCRIPTS / "sweep", self.dir, self.cgroup]
        )

    def spawn(self, *argv):
        """Start a script that prints its process id when it is ready, then reads stdin."""
        process = subprocess.Popen(
            [str(word) for word in argv],
            stdin=self._lifeline,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[self._lock],
            start_new_session=True,
            text=True,
        )
        self._processes.append(process)
        with process.stdout:
            said = process.stdout.readline()
            if not said.strip().isdigit():
                raise RuntimeError(f"cannot make a namespace: {said}{process.stdout.read()}")
        return process, int(said)

    def keep(self):
        """Outlive this process. Returns the id of the process to kill to remove everything."""
        keeper = _detached(["sleep", "infinity"], pass_fds=[self._hold, self._lock])
        self._janitor = None
        return keeper.pid

    def close(self):
        for descriptor in (self._hold, self._lifeline, self._lock):
            os.close(descriptor)
        if self._janitor:
            for process in (*self._processes, self._janitor):
                process.wait(120)


def _cgroup(directory):
    return f"launcher-testbed-{directory.name}"


def _sweep_abandoned():
    """A power cut kills the janitors too. A young directory may not be locked yet."""
    for directory in RUNS.iterdir():
        with contextlib.suppress(FileNotFoundError):
            if time.time() - directory.stat().st_mtime > 3600:
                sweep = ["sh", SCRIPTS / "sweep", directory, _cgroup(directory)]
                run(["flock", "--nonblock", directory, *sweep])


def _detached(argv, **options):
    nowhere = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    return subprocess.Popen(argv, start_new_session=True, cwd="/", **nowhere, **options)


@dataclass(frozen=True)
class Result:
    code: int
    stdout: str
    stderr: str
    seconds: float

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def output(self):
        return self.stdout + self.stderr

    def __repr__(self):
        return f"exit {self.code} after {self.seconds:.1f} s\n{self.output}"


def run(argv, *, check=False, input="", timeout=120):
    argv = [str(word) for word in argv]
    started = time.monotonic()
    stdin = input if isinstance(input, bytes) else input.encode()
    try:
        done = subprocess.run(argv, input=stdin, capture_output=True, timeout=timeout)
    except subprocess.TimeoutExpired as late:
        said = ((late.stdout or b"") + (late.stderr or b"")).decode(errors="replace")
        raise TimeoutError(f"still running after {timeout} s: {argv}\n{said}") from None
    stdout, stderr = (raw.decode(errors="replace") for raw in (done.stdout, done.stderr))
    result = Result(done.returncode, stdout, stderr, time.monotonic() - started)
    if check and result.code:
        raise RuntimeError(f"{' '.join(argv)[-400:]}: {result}")
    return result


def wait_for(condition, timeout=30, what=None):
    """Return the condition's first true value."""
    deadline = time.monotonic() + timeout
    pause = 0.02
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what or condition}")
        time.sleep(pause)
        pause = min(pause * 1.3, 0.25)
    return value
