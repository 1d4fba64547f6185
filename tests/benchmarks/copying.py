"""How long a model takes to reach seven nodes from an eighth, and the launcher's memory.

python -m tests.benchmarks.copying [--megabytes N] [--rate 200mbit]
"""

import argparse
import os
import re
import shutil
import sys

from tests.testbed import NodeSpec, Testbed, models, unavailable
from tests.testbed.workstation import VENV_BIN

MODEL = "test/large"
SHARDS = 4
TIME_TARGET = 2  # times one scp
MEMORY_TARGET = 1.2  # times the peak for a model an eighth as large

# Runs a command, and then prints the peak memory of its largest process.
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def clear(nodes):
    for node in nodes:
        shutil.rmtree(node.hub_dir, ignore_errors=True)


def sync(testbed, nodes):
    """The seconds of the whole command, and of the copy within it."""
    clear(nodes[1:])
    names = ",".join(node.name for node in nodes)
    result = testbed.launcher("sync", "large", "--node", names, check=True, timeout=1800)
    assert "copy-relayed" not in result.stderr, result
    return result.seconds, float(re.findall(r"copying .* in ([\d.]+) s", result.stderr)[-1])


def baseline(source, target, program, folder):
    """One copy over the fabric, with a key that only the baselines use."""
    options = "-o StrictHostKeyChecking=no -i ~/baseline-key"
    command = f"scp -r {options}" if program == "scp" else f'rsync -rL -e "ssh {options}"'
    target.run("rm -rf baseline")
    return source.run(f"{command} {folder} {target.fabric_ip}:baseline", timeout=1800).seconds


def peak_memory(testbed, megabytes):
    """In MiB, while every byte passes through the launcher on its way from this machine."""
    clear(testbed.nodes)
    shutil.rmtree(testbed.operator.hub_dir, ignore_errors=True)
    models.put(testbed.operator.hub_dir, MODEL, shards=1, shard_bytes=megabytes * 10**6)
    command = [sys.executable, "-c", PEAK, VENV_BIN / "launcher", "sync", "large", "--node", "n0"]
    return int(testbed.operator.run(command, check=True, timeout=1800).stdout) / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=800)
    parser.add_argument("--rate", default="200mbit")
    arguments = parser.parse_args()
    if reason := unavailable():
        sys.exit(reason)
    size = arguments.megabytes

    def row(what, seconds):
        load = os.getloadavg()[0]
        print(
            f"{what:<44}{seconds:6.1f} s {size / seconds:6.1f} MB/s   load {load:.1f}", flush=True
        )

    with Testbed([NodeSpec(models=())] * 8, name="copying") as testbed:
        source, first = testbed[0], testbed[1]
        commit = source.add_model(MODEL, shards=SHARDS, shard_bytes=size * 10**6 // SHARDS)
        folder = f".cache/huggingface/hub/{models.folder(MODEL)}/snapshots/{commit}"
        testbed.write_recipe("large", model=MODEL)
        public = source.run("ssh-keygen -q -t ed25519 -N '' -f baseline-key; cat baseline-key.pub")
        first.run("cat >>.ssh/authorized_keys", input=public.stdout)
        print(f"{size} MB in {SHARDS} shards, on {os.cpu_count()} cores")

        row("no limit: rsync, 1 node", baseline(source, first, "rsync", folder))
        whole, copy = sync(testbed, [source, first])
        row("no limit: sync, 1 node, whole command", whole)
        row("no limit: sync, 1 node, the copy alone", copy)

        testbed.each(lambda node: node.limit_rate(arguments.rate))
        row(f"{arguments.rate}: scp, 1 node", scp := baseline(source, first, "scp", folder))
        whole, copy = sync(testbed, testbed.nodes)
        row(f"{arguments.rate}: sync, 7 nodes, whole command", whole)
        row(f"{arguments.rate}: sync, 7 nodes, the copy alone", copy)
        print(f"sync takes {whole / scp:.2f} times one scp (target: {TIME_TARGET})", flush=True)

        source.limit_rate("100gbit")
        small, large = peak_memory(testbed, size // 8), peak_memory(testbed, size)
        print(f"peak memory: {small:.0f} MiB for {size // 8} MB, {large:.0f} MiB for {size} MB")
    sys.exit(whole / scp > TIME_TARGET or large / small > MEMORY_TARGET)


if __name__ == "__main__":
    main()
