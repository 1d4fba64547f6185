"""The real sparkrun and Debian's pdsh. They run only in the operator's namespace."""

import json
import shutil
import subprocess
from pathlib import Path

from tests.testbed import debian, images, models
from tests.testbed.cache import cached, check, write
from tests.testbed.node import MANAGEMENT_NIC

SPARKRUN = "sparkrun==0.4.2"
CHEAP_SSH = ["KexAlgorithms=curve25519-sha256", "Ciphers=aes128-gcm@openssh.com"]
# Not to the head: over a shared connection, sparkrun waits for ever for `docker logs -f` to end.
SHARED_SSH = ["Host * !10.10.0.10", "ControlMaster=auto", "ControlPersist=60"]

# sparkrun asks for memlock=-1, which the test nodes cannot grant.
RUNC = """\
#!/bin/sh
for word; do
  case $last in --bundle) spec=$word/config.json ;; --process) spec=$word ;; esac
  last=$word
done
[ -z "$spec" ] || sed -i 's/,"rlimits":\\[[^]]*\\]//' "$spec"
exec /usr/sbin/runc "$@"
"""


def pdsh(rig, command):
    """In a Debian root of its own, with the launcher's key exchange and every node at once."""
    root = debian.with_packages("debian-pdsh", "pdsh openssh-client")
    enter = 'mount --bind ~ "$0/root" && mount --rbind /dev "$0/dev" && exec chroot "$0" "$@"'
    hosts = ["-f", len(rig.addresses), "-w", ",".join(rig.addresses)]
    argv = ["unshare", "--mount", "sh", "-c", enter, root, "pdsh", "-S", "-R", "ssh", *hosts]
    env = {"PDSH_SSH_ARGS_APPEND": " -o ".join(["-l ops", *CHEAP_SSH])}
    return rig.measure([*argv, command], env=env)


class Sparkrun:
    def __init__(self, rig):
        self._rig = rig
        self._program = [_sparkrun_environment() / "bin/python", "-m", "sparkrun"]
        self._config = rig.operator.home / ".config/sparkrun"
        write(self._config / "registries.yaml", "registries: []\n")
        write(self._config / "config.yaml", "features: {plugins.oci_relay: false}\n")
        for node in rig.nodes:  # its head copies the model to the others, even when they have it
            node.write(".ssh/id_ed25519", rig.operator.key.read_text(), 0o600)
            node.write(".ssh/known_hosts", (rig.operator.home / ".ssh/known_hosts").read_text())
        recipe = {
            "recipe_version": "2",
            "model": models.TINY,
            "runtime": "vllm-distributed",
            "container": images.STANDIN_NO_ENTRYPOINT,
            # It works these out only on nodes that have RDMA.
            "env": {"VLLM_HOST_IP": "{launch.node_host}", "GLOO_SOCKET_IFNAME": MANAGEMENT_NIC},
            "defaults": {
                "tensor_parallel": 1,
                "pipeline_parallel": len(rig.addresses),
                "port": 8000,
                "host": "0.0.0.0",
            },
        }
        rig.testbed.write("peer.yaml", json.dumps(recipe))
        models.put(rig.operator.hub_dir)
        hosts = ["--hosts", ",".join(rig.addresses), "--user", "ops"]
        self._run("cluster", "create", "test", *hosts, "--offline", "-o", "gpu_access_mode=gpus")

    def start_and_stop(self, *, tuned):
        """Times the start. Tuned, it has the cheap key exchange and connections that stay open."""
        self._configure_ssh(CHEAP_SSH + SHARED_SSH if tuned else [])
        tools = [node.dir / "bin" for node in self._rig.nodes]
        for folder in tools:
            write(folder / "runc", RUNC, 0o755)
            (folder / "python3").symlink_to(f"/usr/bin/python{debian.PYTHON}")
        start = self._run(
            "run", "peer.yaml", "--cluster", "test", "--no-follow", "--no-sync-tuning"
        )
        status, text = self._rig.testbed.http(f"http://{self._rig.addresses[0]}:8000/v1/models")
        if status != 200:
            raise RuntimeError(f"sparkrun ended before its engine served: {text}")
        self._rig.testbed.each(lambda node: node.run("docker rm --force $(docker ps -aq)"))
        for folder in tools:
            (folder / "runc").unlink()
            (folder / "python3").unlink()
        return start

    def _configure_ssh(self, options):
        def config(sockets):
            return "\n".join(
                ["User ops", *options, *[f"ControlPath {sockets}/%C"] * bool(options), ""]
            )

        # Both folders are private to a test machine, and short enough for a socket's name.
        write(self._rig.operator.home / ".ssh/config", config("/run"), 0o600)
        for node in self._rig.nodes:
            node.write(".ssh/config", config("/tmp"), 0o600)

    def _run(self, *arguments):
        quiet = ("SPARKRUN_NO_TELEMETRY", "SPARKRUN_NO_DEFAULT_PLUGINS", "HF_HUB_OFFLINE")
        return self._rig.measure([*self._program, *arguments], env=dict.fromkeys(quiet, 1))


def _sparkrun_environment():
    def build(folder):
        check(_python_312(), "-m", "venv", folder)
        check(folder / "bin/python", "-m", "pip", "install", SPARKRUN)

    return cached("sparkrun", SPARKRUN, build)


def _python_312():
    candidates = [shutil.which("python3.12")]
    if shutil.which("pyenv"):
        candidates += Path(check("pyenv", "root").strip()).glob("versions/3.12*/bin/python")
    for python in filter(None, candidates):
        if not subprocess.run([python, "-V"], capture_output=True).returncode:
            return python
    raise SystemExit("sparkrun needs Python 3.12: put python3.12 on PATH, or name the other rows")
