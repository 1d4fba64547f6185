"""Checks, fetches and passes on one model's files, for as long as its stdin is open.

It runs in a container of the recipe's image, or on the operator's machine. A message is two
lengths, a JSON object and a payload. Each order names a method of Courier, and gets one answer.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import hmac
import json
import os
import re
import shutil
import signal
import socket
import struct
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

LENGTHS = struct.Struct("!II")
FRAME = struct.Struct("!I")  # between nodes: this many bytes follow; 0 only shows life
CHUNK = 2**20
GIT_LIMIT = 32 * 2**20  # the hub keeps no larger file in git
LINK_SECONDS = 10
ORPHAN_SECONDS = 60
HUB_FAULTS = {
    "GatedRepoError": "gated",
    "RepositoryNotFoundError": "unknown",
    "RevisionNotFoundError": "revision",
}


class Fault(Exception):
    """Its arguments are a kind, which the launcher knows, and what was said."""


class Hashes:
    """The hub names a large file by its SHA-256, and a small one as git does."""

    def __init__(self, size: int) -> None:
        self.all = [hashlib.sha256()]
        if size <= GIT_LIMIT:
            self.all.append(hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False))

    def update(self, data: bytes | memoryview) -> None:
        for each in self.all:
            each.update(data)

    def digests(self) -> list[str]:
        return [each.hexdigest() for each in self.all]


def stamp(path: Path) -> Path:
    """Where a file's hashes are remembered, until anything changes it."""
    s = path.stat()
    version = repr((path.resolve().name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns))
    return Path.home() / ".cache/launcher/hashes-1" / hashlib.sha256(version.encode()).hexdigest()


def remember(record: Path, digests: list[str]) -> None:
    with contextlib.suppress(OSError):
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(digests))


def is_short(path: Path) -> bool:
    if path.suffix != ".safetensors":
        return False
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length >= 100_000_000:
            return size < 8
        ends = re.findall(rb'"data_offsets"\s*:\s*\[\s*\d+\s*,\s*(\d+)', file.read(length))
    return size < 8 + length + max(map(int, ends), default=0)


class Courier:
    def __init__(self) -> None:
        self.count = 0  # bytes hashed or received in this phase
        self.changed = threading.Condition()
        self.wanted: dict[str, tuple[int, str]] = {}  # size and digest
        self.ready: dict[str, tuple[Path, int]] = {}  # how much of a file can be passed on
        self.arriving: dict[str, tuple[int, Hashes]] = {}
        self.marker: Path | None = None
        self.downloads: Path | None = None

    def configure(self, env: dict[str, str]) -> None:
        os.environ.update(env)

    def claim(self, marker: str) -> bool:
        """False if another node of this copy has the same disk."""
        try:
            Path(marker).touch(exist_ok=False)
            self.marker = Path(marker)
        except OSError as problem:
            return problem.errno != errno.EEXIST
        return True

    def select(self, folder: str, in_cache: bool) -> None:
        self.folder = Path(folder)
        self.repository = self.folder.parent.parent if in_cache else None

    def listing(self, only: str | None) -> dict[str, Any]:
        """`only` names the file, where the model is one."""
        found = (Path(top, name) for top, _, names in os.walk(self.folder) for name in names)
        paths = [self.folder / only] if only else list(found)
        files = {str(path.relative_to(self.folder)): path for path in paths if path.is_file()}
        files = {name: path for name, path in files.items() if "/." not in f"/{name}"}
        indexes = " ".join(
            files[n].read_text() for n in files if re.fullmatch(r"[^/]*index\.json", n)
        )
        return {
            "sizes": {name: path.stat().st_size for name, path in files.items()},
            "shards": list(set(re.findall(r'"([^"]+\.(?:safetensors|bin))"', indexes))),
            "short": [name for name, path in files.items() if is_short(path)],
        }

    def inventory(self, names: list[str]) -> dict[str, Any]:
        def describe(name: str) -> list[Any]:
            path = self.folder / name
            claim = path.readlink().name if self.repository and path.is_symlink() else ""
            return [path.stat().st_size, self._digests(path), claim, is_short(path)]

        self.count = 0
        present = [name for name in names if (self.folder / name).is_file()]
        with ThreadPoolExecutor(8) as pool:
            return dict(zip(present, pool.map(describe, present)))  # noqa: B905

    def expect(self, files: dict[str, tuple[int, str]], receive: bool) -> dict[str, Any]:
        """Which files are here, and how many bytes each of the others still needs."""
        self.wanted, self.count, lacking = files, 0, {}
        for name, (size, digest) in files.items():
            path, home = self.folder / name, self._home(name)
            if receive and not self._matches(path, size, digest):
                if self.repository and self._matches(home, size, digest):
                    self._link(name)  # another commit has the same file
                elif self.repository or not path.exists() or is_short(path):
                    partial = self._partial(name)
                    lacking[name] = (
                        max(size - partial.stat().st_size, 0) if partial.exists() else size
                    )
            if self._matches(path, size, digest):
                self.ready[name] = (path, size)
        disk = next(path for path in (self.folder, *self.folder.parents) if path.exists())
        self.count = 0
        return {"held": list(self.ready), "lacking": lacking, "free": shutil.disk_usage(disk).free}

    def distrust(self, name: str) -> None:
        with contextlib.suppress(OSError):
            stamp(self.folder / name).unlink()

    def finish(self, ref: str | None, evict: bool) -> None:
        if ref and self.repository:
            path = self.repository / "refs" / ref
            named = path.read_text().strip() if path.exists() else ""
            if not (named and (self.folder.parent / named).exists()):
                with contextlib.suppress(OSError):  # a cache that is only read needs no ref
                    path.parent.mkdir(parents=True, exist_ok=True)
                    draft = self.repository / f".ref-{os.urandom(4).hex()}"
                    draft.write_text(self.folder.name)
                    draft.replace(path)
        for path, _ in self.ready.values() if evict else ():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def close(self, *_: object) -> None:
        if self.marker:
            self.marker.unlink(missing_ok=True)
        if self.downloads:
            shutil.rmtree(self.downloads, ignore_errors=True)
        os._exit(0)

    # Receiving. A file takes its name only once it is verified.

    def begin(self, name: str) -> int:
        partial, size = self._partial(name), self.wanted[name][0]
        partial.parent.mkdir(parents=True, exist_ok=True)
        hashes = Hashes(size)
        with partial.open("ab+") as file:
            file.truncate(min(file.tell(), size))
            file.seek(0)
            while chunk := file.read(CHUNK):
                hashes.update(chunk)
            self.arriving[name] = (file.tell(), hashes)
        self._offer(name, partial, self.arriving[name][0])
        return self.arriving[name][0]

    def write(self, name: str, payload: bytes | memoryview) -> None:
        offset, hashes = self.arriving[name]
        with self._partial(name).open("r+b") as file:
            file.seek(offset)
            file.write(payload)
        self._offer(name, self._partial(name), offset + len(payload))
        hashes.update(payload)
        self.arriving[name] = (offset + len(payload), hashes)
        with self.changed:
            self.count += len(payload)

    def end(self, name: str) -> None:
        self._accept(name, self._partial(name), self.arriving.pop(name)[1].digests())

    def fetch(self, name: str, host: str, port: int, secret: str) -> None:
        offset, size = self.begin(name), self.wanted[name][0]
        try:
            link = socket.create_connection((host, port), LINK_SECONDS / 2)
        except OSError as problem:
            raise Fault("link", str(problem)) from None
        link.settimeout(LINK_SECONDS)
        buffer = memoryview(bytearray(CHUNK))
        with link:
            proof = hmac.digest(secret.encode(), receive(link, buffer[:32]), "sha256")
            link.sendall(proof + json.dumps([name, offset]).encode() + b"\n")
            while self.arriving[name][0] < size:
                (length,) = FRAME.unpack(receive(link, buffer[: FRAME.size]))
                self.write(name, receive(link, buffer[:length]))
        self.end(name)

    # Passing on, from the first byte that has arrived

    def listen(self, host: str, secret: str) -> int:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            server = socket.create_server((host, 0), family=family)
        except OSError as problem:
            raise Fault("link", str(problem)) from None

        def accept() -> None:
            while True:
                in_thread(self._send, server.accept()[0], secret)

        in_thread(accept)
        return int(server.getsockname()[1])

    def read(self, name: str, offset: int, length: int) -> bytes:
        while not (part := self._await(name, offset + length - 1)):
            pass
        with part[0] as file:
            file.seek(offset)
            return bytes(file.read(length))

    def _send(self, link: socket.socket, secret: str) -> None:
        with link, link.makefile("rb") as requests, contextlib.suppress(OSError):
            link.settimeout(LINK_SECONDS)
            link.sendall(challenge := os.urandom(32))
            proof = hmac.digest(secret.encode(), challenge, "sha256")
            if not hmac.compare_digest(requests.read(32), proof):
                return
            name, offset = json.loads(requests.readline())
            link.settimeout(ORPHAN_SECONDS)
            while offset < self.wanted[name][0]:
                if not (part := self._await(name, offset)):
                    link.sendall(FRAME.pack(0))
                    continue
                with part[0] as file:
                    length = min(part[1] - offset, CHUNK)
                    link.sendall(FRAME.pack(length))
                    if link.sendfile(file, offset, length) < length:
                        return
                offset += length

    def _await(self, name: str, offset: int) -> tuple[Any, int] | None:
        with self.changed:
            if not self.changed.wait_for(lambda: self.ready.get(name, ("", 0))[1] > offset, 2):
                return None
            return self.ready[name][0].open("rb", buffering=0), self.ready[name][1]

    # The hub

    def lookup(self, model: str, revision: str) -> dict[str, Any]:
        with asking_hub() as hub:
            info = hub.HfApi().model_info(model, revision=revision, timeout=LINK_SECONDS)
        return {"commit": info.sha, "names": [file.rfilename for file in info.siblings]}

    def published(self, model: str, commit: str, names: list[str]) -> dict[str, Any]:
        with asking_hub() as hub, ThreadPoolExecutor(8) as pool:
            urls = [hub.hf_hub_url(model, name, revision=commit) for name in names]
            found = list(pool.map(hub.get_hf_file_metadata, urls))
        return {name: [file.size, file.etag] for name, file in zip(names, found)}  # noqa: B905

    def download(self, model: str, name: str) -> None:
        assert self.repository
        with self.changed:
            if not self.downloads:
                self.downloads = self.repository / ".launcher-download"
                shutil.rmtree(self.downloads, ignore_errors=True)
                self._home(name).parent.mkdir(parents=True, exist_ok=True)
        with asking_hub() as hub:
            path = Path(
                hub.hf_hub_download(
                    model, name, revision=self.folder.name, local_dir=self.downloads
                )
            )
        self._accept(name, path, self._digests(path, counted=False))
        self._partial(name).unlink(missing_ok=True)
        with self.changed:
            self.count += self.wanted[name][0]

    def progress(self) -> int:
        under_way = 0
        with contextlib.suppress(OSError):
            files = self.downloads.rglob("*") if self.downloads else ()
            under_way = sum(file.stat().st_size for file in files if file.is_file())
        return self.count + under_way

    # Where things lie

    def _home(self, name: str) -> Path:
        digest = self.wanted[name][1]
        return self.repository / "blobs" / digest if self.repository else self.folder / name

    def _partial(self, name: str) -> Path:
        tag = hashlib.sha256(os.fsencode(name)).hexdigest()[:8]
        hidden = "" if self.repository else "."
        return self._home(name).with_name(f"{hidden}{self.wanted[name][1]}.{tag}.incomplete")

    def _offer(self, name: str, path: Path, length: int) -> None:
        with self.changed:
            self.ready[name] = (path, length)
            self.changed.notify_all()

    def _accept(self, name: str, arrived: Path, digests: list[str]) -> None:
        (size, digest), home = self.wanted[name], self._home(name)
        if digest not in digests:
            self._offer(name, arrived, 0)
            arrived.unlink()
            raise Fault("corrupt", f"its SHA-256 is {digests[0]}")
        with arrived.open("rb") as file:
            os.fsync(file.fileno())
        with self.changed:
            arrived.replace(home)
            self._offer(name, home, size)
        remember(stamp(home), digests)
        if self.repository:
            self._link(name)

    def _link(self, name: str) -> None:
        path, home = self.folder / name, self._home(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = home.with_name(f".link-{os.urandom(4).hex()}")
        draft.symlink_to(os.path.relpath(home, path.parent))
        draft.replace(path)

    def _matches(self, path: Path, size: int, digest: str) -> bool:
        return path.is_file() and path.stat().st_size == size and digest in self._digests(path)

    def _digests(self, path: Path, counted: bool = True) -> list[str]:
        record = stamp(path)
        with contextlib.suppress(OSError, ValueError):
            return list(json.loads(record.read_text()))
        hashes = Hashes(path.stat().st_size)
        with path.open("rb") as file:
            while chunk := file.read(CHUNK):
                hashes.update(chunk)
                self.count += len(chunk) * counted
        remember(record, hashes.digests())
        return hashes.digests()


@contextlib.contextmanager
def asking_hub() -> Any:
    try:
        import huggingface_hub

        yield huggingface_hub
    except Exception as problem:
        if getattr(problem, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EACCES):
            raise
        status = getattr(getattr(problem, "response", None), "status_code", None)
        kind = HUB_FAULTS.get(type(problem).__name__, "unknown" if status == 401 else "hub")
        said = " ".join(str(problem).split()) or repr(problem)
        if token := os.environ.get("HF_TOKEN", "").strip():
            said = said.replace(token, "[secret]")
        raise Fault(kind, said[:300]) from None


def receive(link: socket.socket, buffer: memoryview) -> memoryview:
    filled = 0
    try:
        while filled < len(buffer):
            if not (count := link.recv_into(buffer[filled:])):
                raise ConnectionError("the connection was closed")
            filled += count
    except OSError as problem:
        raise Fault("link", str(problem)) from None
    return buffer


def in_thread(work: Any, *arguments: Any) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


def main() -> None:
    courier, lock = Courier(), threading.Lock()
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not pass for an answer

    def say(message: dict[str, Any], payload: bytes = b"") -> None:
        text = json.dumps(message).encode()
        with lock, contextlib.suppress(OSError):
            answers.write(LENGTHS.pack(len(text), len(payload)) + text + payload)
            answers.flush()

    def obey(number: int, method: str, arguments: dict[str, Any]) -> None:
        try:
            result = getattr(courier, method)(**arguments)
        except Fault as fault:
            say({"id": number, "fault": fault.args})
        except Exception as problem:
            full = getattr(problem, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            kind = "link" if isinstance(problem, ConnectionError) else "other"
            say({"id": number, "fault": ["full" if full else kind, str(problem) or repr(problem)]})
        else:
            is_data = isinstance(result, bytes)
            say({"id": number}, result) if is_data else say({"id": number, "result": result})

    def report() -> None:
        while True:
            time.sleep(0.5)
            say({"progress": courier.progress()})

    for ending in (signal.SIGTERM, signal.SIGALRM):
        signal.signal(ending, courier.close)
    in_thread(report)
    try:
        while True:
            signal.alarm(ORPHAN_SECONDS)  # a machine that is cut off closes nothing
            text, payload = map(sys.stdin.buffer.read, LENGTHS.unpack(sys.stdin.buffer.read(8)))
            number, method, arguments = json.loads(text)
            if payload:  # in the order in which they came
                obey(number, method, {**arguments, "payload": payload})
            else:
                in_thread(obey, number, method, arguments)
    finally:
        courier.close()


if __name__ == "__main__":
    main()
