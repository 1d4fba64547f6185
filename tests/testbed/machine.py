"""A small Debian machine in namespaces, with a Docker engine of its own."""

import contextlib
import json
import os
import shutil
import signal
from pathlib import Path

from . import debian
from .cache import check, write
from .sandbox import SCRIPTS, run

REPOSITORIES = "image/overlay2/repositories.json"


class Machine:
    def __init__(self, sandbox, name):
        self.name = name
        self.dir = sandbox.dir / name
        self.pid = None
        self._sandbox = sandbox

    def make_disk(self):
        shutil.rmtree(self.dir, ignore_errors=True)
        for part in ("upper/var/lib/docker", "work", "root", "docker"):
            (self.dir / part).mkdir(parents=True)

    def power_on(self, mounts=None):
        """`mounts` maps paths on the machine to directories outside it."""
        pairs = [path for inner, outer in (mounts or {}).items() for path in (outer, inner)]
        namespaces = ["--mount", "--uts", "--ipc", "--net", "--pid", "--fork", "--kill-child"]
        boot = ["sh", SCRIPTS / "boot", debian.node_root(), self.dir, self.name, *pairs]
        self._unshare, self.pid = self._sandbox.spawn(
            "env", "-i", f"PATH={debian.PATH}", "unshare", *namespaces, *boot
        )

    def power_off(self):
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)
            self._unshare.wait(60)
            self.pid = None

    def enter(self, *argv):
        """The argv that runs `argv` on the machine, as root."""
        namespaces = ["--mount", "--uts", "--ipc", "--net", "--pid"]
        environment = ["env", "-i", f"PATH={debian.PATH}", "HOME=/root"]
        return ["nsenter", f"--target={self.pid}", *namespaces, *environment, *argv]

    def path(self, inner):
        """Where this process can read and write the machine's file."""
        return Path(f"/proc/{self.pid}/root") / str(inner).lstrip("/")

    def docker(self, *arguments, check=True, **options):
        return run(self.enter("docker", *arguments), check=check, **options)

    def start_docker(self):
        self._shell(f"""
            setsid dockerd --bridge none --iptables=false --ip-forward=false --ip-masq=false \\
                --storage-driver overlay2 --cgroup-parent /{self._sandbox.cgroup}/{self.name} \\
                </dev/null >>/var/log/dockerd.log 2>&1 &
            until [ -S /run/docker.sock ] && docker ps >/dev/null 2>&1; do
                kill -0 $! || {{ tail /var/log/dockerd.log; exit 1; }}
                sleep 0.02
            done
        """)

    def stop_docker(self):
        """As `systemctl stop docker` does, this stops the containers too."""
        self._shell("""
            pid=$(cat /run/docker.pid) && kill $pid
            while kill -0 $pid 2>/dev/null; do sleep 0.02; done
        """)

    def link_images(self, stores):
        """Give a stopped Docker the images of other data roots, without copying their files."""
        data = self.dir / "docker"
        tags = self._tags(data)
        for store in stores:
            check("cp", "--archive", "--link", "--force", store / "overlay2", data)
            check("cp", "--archive", store / "image", data)
            for repository, references in self._tags(store).items():
                tags.setdefault(repository, {}).update(references)
        write(data / REPOSITORIES, json.dumps({"Repositories": tags}))

    @staticmethod
    def _tags(data):
        with contextlib.suppress(FileNotFoundError):
            return json.loads((data / REPOSITORIES).read_text())["Repositories"]
        return {}

    def _shell(self, script):
        return run(self.enter("sh", "-c", script), check=True)
