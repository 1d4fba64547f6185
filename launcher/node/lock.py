"""A deployment's lock on a node. A process holds it, so it cannot outlive its owner."""

import hashlib

from launcher.node.command import Command, script

HEARTBEAT_SECONDS = 10

# The folder is open to all, as operators may log in as different users. The lock ends with
# stdin, or when the heartbeats stop because the operator's machine is gone. Askers take turns,
# so that one who is refused never reads the holder's name before it is written.
_HOLD = f"""\
[ -d "$1/turn" ] || mkdir -m 777 "$1" "$1/turn" 2>/dev/null
read -r machine 2>/dev/null </proc/sys/kernel/hostname
command -v flock >/dev/null && [ -r "$1" ] || {{ echo "unsupported $machine"; exit; }}
exec 9<"$1"
[ -r "$1/turn/." ] && exec 8<"$1/turn/." && timeout 5 flock 8
flock -n 9 || {{ echo "refused $machine $(cat "$1/holder" 2>/dev/null)"; exit; }}
rm -f "$1/holder"; (umask 022; set -C; printf %s "$2" >"$1/holder") 2>/dev/null
exec 8<&-
echo "held $machine"
while timeout {HEARTBEAT_SECONDS * 6} sh -c 'read -r beat' 9<&-; do :; done
"""


def hold(deployment: str, holder: str) -> Command:
    digest = hashlib.sha256(deployment.encode(errors="replace")).hexdigest()[:16]
    return script(_HOLD, f"/tmp/launcher-lock-{digest}", holder, timeout=None)


def read_answer(line: bytes) -> tuple[str, str | None]:
    """The machine's own name, and who holds the lock if it was refused."""
    verdict, _, rest = line.decode(errors="replace").partition(" ")
    machine, _, holder = rest.partition(" ")
    return machine, (holder or "another operator") if verdict == "refused" else None


def holder(user: str, machine: str, command: str, process: int) -> str:
    """Other operators' launchers read this, whatever their version."""
    return f"{user}@{machine} ({command}, process {process})"


def is_watcher(holder: str) -> bool:
    return "(watch, " in holder
