"""Docker commands, and what their replies mean."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from launcher.node.command import Command, script
from launcher.node.record import (
    CLAIMS_LABEL,
    DEPLOYMENT_LABEL,
    RECORD_LABEL,
    SCHEMA_LABEL,
    FoundContainer,
    Record,
    read_record,
)

DAEMON_ERROR = 125  # `docker run` itself failed, not the command in it
CLAIM_LOST = 75  # the exit code of a start whose GPUs or ports were taken since the probe


@dataclass(frozen=True)
class Secret:
    value: str = field(repr=False)
    source: str  # a shell word that gives the value on the operator's machine, for dry runs
    setup: str = ""  # a line that a dry run needs once, before that word


@dataclass(frozen=True)
class ContainerSpec:
    name: str
    image: str
    argv: tuple[str, ...]  # the engine's command
    prelude: tuple[str, ...]  # what runs it: the image's wrapper, then our fixed scripts
    env: Mapping[str, str]
    secrets: Mapping[str, Secret]
    options: tuple[str, ...]
    folders: tuple[str, ...]  # made first as the SSH user, or Docker would make them as root
    record: Record

    @property
    def command(self) -> tuple[str, ...]:
        return self.prelude + self.argv


def make_folders(spec: ContainerSpec) -> Command:
    return Command(("mkdir", "-p", *spec.folders))


# For a node that was not probed, whose user's ids are not known.
_RUN_AS_CALLER = 'exec docker run --user "$(id -u):$(id -g)" "$@"'


def run(spec: ContainerSpec) -> Command:
    program = ("docker", "run") if "--user" in spec.options else script(_RUN_AS_CALLER).argv
    argv = [*program, "--detach", "--name", spec.name, *spec.options]
    for name, value in spec.record.labels().items():
        argv += ["--label", f"{name}={value}"]
    for name, value in spec.env.items():
        argv += ["--env", f"{name}={value}"]
    for name in spec.secrets:
        argv += ["--env", name]
    argv += ["--entrypoint", spec.command[0], spec.image, *spec.command[1:]]
    return Command(tuple(argv), secrets={name: s.value for name, s in spec.secrets.items()})


# Every user of a node can open /tmp, so a lock on it orders all operators and leaves no file.
_IF_UNCLAIMED = f"""\
exec 9</tmp && flock 9 2>/dev/null
taken=$(docker ps --filter label={CLAIMS_LABEL} --format '{{{{.Label "{CLAIMS_LABEL}"}}}}') || exit
for claim in $taken; do
  case " $1 " in *" $claim "*) echo "$claim"; exit {CLAIM_LOST};; esac
done
shift
while [ "$1" != -- ]; do [ -d "$1" ] || mkdir -p "$1" || exit; shift; done
shift
"$@" 9<&-
"""


def _if_unclaimed(record: Record, command: Command, folders: Sequence[str] = ()) -> Command:
    claims = " ".join(sorted(record.claims))
    guarded = script(_IF_UNCLAIMED, claims, *folders, "--", *command.argv, timeout=300)
    return replace(guarded, secrets=command.secrets)


def start(spec: ContainerSpec) -> Command:
    """`run`, unless another operator has just claimed the same GPUs or ports."""
    return _if_unclaimed(spec.record, run(spec), spec.folders)


def restart(container: FoundContainer) -> Command:
    """Prints the time of the start, from which the log is the new run's."""
    text = 'docker start "$1" >/dev/null && docker inspect --format "{{.State.StartedAt}}" "$1"'
    return _if_unclaimed(container.record, script(text, container.name))


def stop(names: Iterable[str], grace: int) -> Command:
    return Command(("docker", "stop", "-t", str(grace), *names), timeout=grace + 120)


def remove(names: Iterable[str]) -> Command:
    return Command(("docker", "rm", "--force", "--volumes", *names), timeout=120)


def test_image(image: str, test: str) -> Command:
    """Run a shell test in a container that is gone when it ends."""
    argv = ("docker", "run", "--rm", "--network", "none", "--entrypoint", "sh", image, "-c", test)
    return Command(argv, timeout=120)


def exec_in(name: str, argv: Sequence[str], timeout: float | None = 60) -> Command:
    return Command(("docker", "exec", "--interactive", name, *argv), timeout=timeout)


def logs(name: str, *, follow: bool = False, tail: int | None = None, since: str = "") -> Command:
    """Both of a container's streams on stdout, each line after its time and a space."""
    options = ["--follow"] if follow else []
    options += ["--tail", str(tail)] if tail is not None else []
    options += ["--since", since] if since else []
    return script('exec docker logs --timestamps "$@" 2>&1', *options, name, timeout=None)


_FIELDS = "[{{json .Id}},{{json .Name}},{{json .Image}},{{json .State}},{{json .Config}}]"

# A container that goes between the two calls is no error.
LIST_FUNCTION = f"""\
containers() {{
  ids=$(docker ps --all --quiet --filter "label=${{1:-{SCHEMA_LABEL}}}") || return
  [ -z "$ids" ] || docker container inspect --format '{_FIELDS}' $ids 2>/dev/null
  return 0
}}
"""


# As much of _FIELDS as `docker ps` can tell.
_LABELS = ",".join(
    '"NAME":{{json (.Label "NAME")}}'.replace("NAME", name) for name in (SCHEMA_LABEL, RECORD_LABEL)
)
_BRIEF_FIELDS = (
    '[{{json .ID}},{{json .Names}},"",{"Running":{{eq .State "running"}}},'
    '{"Labels":{' + _LABELS + "}}]"
)


def list_containers(deployment: str | None = None) -> Command:
    return script(LIST_FUNCTION + 'containers "$1"', _label(deployment), timeout=30)


def list_briefly(deployment: str | None = None) -> Command:
    """Names, labels and whether each runs, in one call where `list_containers` makes two."""
    options = ("--all", "--no-trunc", "--filter", f"label={_label(deployment)}")
    return Command(("docker", "ps", *options, "--format", _BRIEF_FIELDS), timeout=30)


def inspect(ids: Iterable[str]) -> Command:
    """The rest about listed containers. One that has gone is no error, if Docker answers."""
    return script('docker container inspect --format "$@" || docker ps --quiet', _FIELDS, *ids)


def _label(deployment: str | None) -> str:
    return f"{DEPLOYMENT_LABEL}={deployment}" if deployment else SCHEMA_LABEL


def read_containers(lines: Iterable[str], node: str) -> tuple[list[FoundContainer], list[str]]:
    """Our containers, and the names of those whose labels this version cannot read."""
    found, unreadable = [], []
    for line in lines:
        if not line.startswith("["):
            continue
        identity, name, image_id, state, config = json.loads(line)
        name = name.lstrip("/")
        record = read_record(config["Labels"])
        if record is None:
            unreadable.append(name)
            continue
        found.append(
            FoundContainer(
                identity,
                name,
                replace(record, node=node),  # another laptop may call the node something else
                running=state["Running"],
                exit_code=state.get("ExitCode", 0),
                paused=state.get("Paused", False),
                out_of_memory=state.get("OOMKilled", False),
                start_error=state.get("Error", ""),
                started_at=state.get("StartedAt", ""),
                finished_at=state.get("FinishedAt", ""),
                image=config.get("Image", ""),
                image_id=image_id,
                command=(*(config.get("Entrypoint") or ()), *(config.get("Cmd") or ())),
                environment=dict(entry.partition("=")[::2] for entry in config.get("Env") or ()),
            )
        )
    return found, unreadable
