"""What is asked of a node again and again while a deployment is watched."""

from dataclasses import dataclass

from launcher.node.command import Command, Reply, script

STOP_SECONDS = 20  # within which `stop` goes from signalling a container to removing it


@dataclass(frozen=True)
class GpuLoad:
    """None where the GPU does not tell, as with unified memory."""

    used: int | None  # bytes
    memory: int | None
    percent: int | None


def gpu_loads() -> Command:
    query = "--query-gpu=index,memory.used,memory.total,utilization.gpu"
    return Command(("nvidia-smi", query, "--format=csv,noheader,nounits"), timeout=20)


def read_gpu_loads(reply: Reply) -> dict[int, GpuLoad]:
    loads = {}
    for line in reply.text.splitlines():
        match [int(cell) if cell.strip().isdecimal() else None for cell in line.split(",")]:
            case [int(index), used, memory, percent]:
                loads[index] = GpuLoad(used and used << 20, memory and memory << 20, percent)
    return loads


def kill(container: str) -> Command:
    """Not `docker stop`, which a watcher would take for somebody's decision."""
    return script('docker kill "$1"; docker wait "$1"', container)


def recent_signals(container: str) -> Command:
    window = (f"--since={STOP_SECONDS}s", "--until=0s", "--filter=event=kill")
    signal = '--format={{index .Actor.Attributes "signal"}}'
    return Command(
        ("docker", "events", *window, f"--filter=container={container}", signal), timeout=20
    )


def is_being_stopped(reply: Reply) -> bool:
    """`docker stop` begins with a gentler signal than `docker kill`; a crash has none."""
    return any(signal != "9" for signal in reply.text.split())
