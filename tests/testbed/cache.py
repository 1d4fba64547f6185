"""Downloads and builds, kept outside the checkout and made once however many processes ask."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "launcher-testbed"


def cached(name, inputs, build):
    """The directory that `build(directory)` filled; `inputs` is all that its content depends on."""
    done = CACHE / f"{name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]}"
    if done.exists():
        return done
    CACHE.mkdir(parents=True, exist_ok=True)
    with Path(f"{done}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not done.exists():
            print(f"testbed: building {name} (once)", file=sys.stderr, flush=True)
            partial = Path(f"{done}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            build(partial)
            partial.rename(done)
    return done


def check(*argv, **options):
    """Run a command on this machine and return its stdout; a failure carries what it said."""
    argv = [str(word) for word in argv]
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    done = subprocess.run(argv, capture_output=True, text=True, errors="replace", **options)
    if done.returncode:
        said = (done.stdout + done.stderr)[-4000:]
        raise RuntimeError(f"{' '.join(argv)} exited {done.returncode}:\n{said}")
    return done.stdout


def write(path, content, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    path.chmod(mode)
    return path
