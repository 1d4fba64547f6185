"""The commands that bring images, models and recipe folders to a node."""

from collections.abc import Sequence
from dataclasses import replace

from launcher.node.command import Command, script
from launcher.node.facts import BASES_LABEL
from launcher.node.scripts import python, source

# What passes through these containers' stdout is data, and no log.
_PASSING = ("run", "--rm", "--interactive", "--log-driver", "none", "--no-healthcheck")

# The folder takes its name once it is whole. Others on the node have no business in it.
_UNPACK = """\
mkdir -p "${1%/*}" && chmod 700 "${1%/*}" && draft=$(mktemp -d "$1.XXXXXX") || exit
trap 'rm -rf "$draft"' EXIT
trap 'exit 1' TERM HUP PIPE
head -c "$2" | tar -xpf - --no-same-owner -C "$draft" && chmod 755 "$draft" || exit
mv -T "$draft" "$1" || [ -d "$1" ]
"""

# A node without the image can run no container, so bash is its TCP client.
_RECEIVE_IMAGE = """\
command -v bash >/dev/null || { echo "it has no bash" >&2; exit 1; }
exec bash -c '
(sleep 8; echo "no answer" >&2; kill $$) >/dev/null & watch=$!
exec 3<>"/dev/tcp/$0/$1"; opened=$?
kill $watch; [ $opened = 0 ] || exit
printf %s "$LAUNCHER_TICKET" >&3
exec docker load --quiet <&3' "$@"
"""

_COURIER_MODULES = ("basics", "hashing", "shelf", "links", "hub", "orders")  # as they are imported

# With site packages, for huggingface_hub, but never a module from the working directory.
_START_COURIER = """\
import sys
del sys.path[0]
from types import ModuleType
for name, text in zip(sys.argv[1::2], sys.argv[2::2]):
    module = sys.modules["launcher.node.scripts.courier." + name] = ModuleType(name)
    exec(text, vars(module))
module.Courier().take_orders()
"""

_DOCKER_SPACE = """\
path=$(docker info --format '{{.DockerRootDir}}') || exit
stat -f -c '%a %S' "$path"
"""


def unpack_folder(path: str, archive_size: int) -> Command:
    return script(_UNPACK, path, str(archive_size), timeout=None)


def courier_program(interpreter: str) -> tuple[str, ...]:
    modules = (word for name in _COURIER_MODULES for word in (name, source(f"courier/{name}.py")))
    return (interpreter, "-c", _START_COURIER, *modules)


def courier(image: str, options: Sequence[str], folders: Sequence[str]) -> Command:
    program, *arguments = courier_program("python3")
    argv = ("docker", *_PASSING, *options, "--entrypoint", program, image, *arguments)
    text = 'while [ "$1" != -- ]; do mkdir -p "$1" || exit; shift; done; shift; exec "$@"'
    return script(text, *folders, "--", *argv, timeout=None)


def pull(reference: str) -> Command:
    return Command(("docker", "pull", reference), timeout=None)


def tag(existing: str, name: str) -> Command:
    return Command(("docker", "tag", existing, name))


def inspect(image: str) -> Command:
    return Command(("docker", "image", "inspect", "--format", "{{json .}}", image))


def build(name: str, folder: str, base: str, bases: str, *, offline: bool) -> Command:
    options = ("--network", "none" if offline else "host", "--force-rm", "--tag", name)
    inputs = ("--build-arg", f"BASE_IMAGE={base}", "--label", f"{BASES_LABEL}={bases}")
    return script('exec docker build "$@" 2>&1', *options, *inputs, folder, timeout=None)


def docker_space() -> Command:
    """Prints the free blocks, and their size."""
    return script(_DOCKER_SPACE)


def save(image: str) -> Command:
    return Command(("docker", "save", image), timeout=None)


def load() -> Command:
    return Command(("docker", "load", "--quiet"), timeout=None)


def send_image(image: str, address: str, tickets: Sequence[str]) -> Command:
    program, *arguments = python("image_sender.py")
    options = (*_PASSING, "--init", "--network", "host", "--env", "LAUNCHER_TICKETS")
    argv = ("docker", *options, "--entrypoint", program, image, *arguments, address)
    command = script('image=$1; shift; docker save "$image" | "$@"', image, *argv, timeout=None)
    return replace(command, secrets={"LAUNCHER_TICKETS": " ".join(tickets)})


def receive_image(address: str, port: int, ticket: str) -> Command:
    command = script(_RECEIVE_IMAGE, address, str(port), timeout=None)
    return replace(command, secrets={"LAUNCHER_TICKET": ticket})
