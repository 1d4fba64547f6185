"""What surrounds an engine in its container: identity, mounts, devices, limits and wrappers."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass

from launcher.config.recipe import Recipe
from launcher.engines.engine import TLS_CERT_FILE, TLS_KEY_FILE
from launcher.engines.flags import has_flag
from launcher.node.facts import GIB, Image, NodeFacts
from launcher.node.paths import HF_HOME, HF_HUB_CACHE, HOME
from launcher.node.record import Record
from launcher.planning.layout.links import link_mounts
from launcher.planning.recipe.secrets import TLS_CERT, TLS_KEY

# The files live in the container's own layer, so they go when it does.
WRITE_TLS_FILES = (
    "sh",
    "-c",
    f'(umask 077; mkdir -p "${{0%/*}}" && printf "%s\\n" "${TLS_CERT}" >"$0"'
    f' && printf "%s\\n" "${TLS_KEY}" >"$1") && unset {TLS_KEY} && shift && exec "$@"',
    TLS_CERT_FILE,
    TLS_KEY_FILE,
)

# Compilers cache under HOME, which outlives the container. Inductor alone would use /tmp.
_CACHES = {
    "HF_HOME": HF_HOME,
    "HF_HUB_CACHE": HF_HUB_CACHE,
    "TORCHINDUCTOR_CACHE_DIR": f"{HOME}/.cache/torchinductor",
}
_PROGRAM = re.compile(r"vllm|vllm-router|sglang|smg|sgl-router|sgl-model-gateway|python[\d.]*")
_SHELLS = ("sh", "bash", "dash", "zsh")
_RDMA_LIMITS = ("memlock=-1", "stack=67108864", "nofile=131072")


@dataclass(frozen=True)
class Runtime:
    options: tuple[str, ...]
    env: dict[str, str]
    folders: tuple[str, ...]


def container_name(record: Record) -> str:
    """Readable where the deployment's name allows, and unique whatever it is."""
    slug = re.sub(r"[^a-z0-9]+", "-", record.deployment.lower()).strip("-")[:40]
    identity = f"{record.deployment}\0{record.cluster}\0{record.launch}"
    unique = hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:10]
    parts = ["launcher", slug, f"{record.role}{record.replica}", f"rank{record.rank}", unique]
    return "-".join(filter(None, parts))


def image_wrapper(image: Image | None, command: Sequence[str]) -> tuple[str, ...]:
    """The part of an ENTRYPOINT that sets things up and runs its arguments, less any engine."""
    words = image.entrypoint if image else ()
    programs = [word.rpartition("/")[2] for word in words]
    for position, program in enumerate(programs):
        opens_a_shell = program in _SHELLS and all(w[:1] == "-" for w in words[position + 1 :])
        if _PROGRAM.fullmatch(program) or opens_a_shell or words[position] == command[0]:
            return words[:position]
        if program in _SHELLS and re.fullmatch(r"-\w*c", words[position + 1]):
            runs_its_arguments = "$@" in " ".join(words) and "vllm serve" not in " ".join(words)
            return words if runs_its_arguments else words[:position]
    return words


def bind(source: str, target: str, *, read_only: bool = False) -> tuple[str, str]:
    """--mount, unlike --volume, takes any path and never makes a missing one as root."""
    fields = ["type=bind", f"source={source}", f"target={target}"] + ["readonly"] * read_only
    quoted = ('"' + f.replace('"', '""') + '"' if re.search('[,"\n]', f) else f for f in fields)
    return "--mount", ",".join(quoted)


def recipe_folder(facts: NodeFacts, digest: str) -> str:
    return f"{facts.state_dir}/recipes/{digest}"


def hub_mounts(facts: NodeFacts) -> list[str]:
    mounts = {HF_HUB_CACHE: facts.cache.hub, **link_mounts(HF_HUB_CACHE, facts.model_links)}
    return [word for target, source in mounts.items() for word in bind(source, target)]


def path_mounts(path: str, facts: NodeFacts, *, read_only: bool = True) -> list[str]:
    """A model at its own path, with what its links lead to."""
    is_file = facts.model is not None and facts.model.folder != path
    linked = link_mounts(path, () if is_file else facts.model_links)
    binds = (bind(source, target, read_only=True) for target, source in linked.items())
    return [*bind(path, path, read_only=read_only), *(word for each in binds for word in each)]


def basic_runtime(facts: NodeFacts) -> Runtime:
    """Runs as the SSH user, so that whatever it writes to the node stays theirs."""
    account, home = facts.account, f"{facts.state_dir}/home"
    options = ["--init", "--network", "host"]
    if facts.docker.rootless:
        options += ["--user", "0:0"]  # there, root in the container is the SSH user
    elif account.uid is not None:
        options += ["--user", f"{account.uid}:{account.gid}"]
        options += (word for group in account.groups for word in ("--group-add", str(group)))
    # The image has no passwd entry for this user, so libraries need these to name them.
    env = {"HOME": HOME, "USER": account.name, "PYTHONUNBUFFERED": "1"}
    return Runtime((*options, *bind(home, HOME)), env, (home,))


def _shared_memory(recipe: Recipe, facts: NodeFacts) -> list[str]:
    """In the host's /dev/shm, systemd-logind deletes a user's files once they have logged out.

    So it is shared only between prefill and decode, whose containers use CUDA IPC.
    """
    if recipe.resources.shm:
        return ["--shm-size", str(recipe.resources.shm)]
    if has_flag(recipe.docker_args, "--ipc", "--shm-size"):
        return []
    if recipe.prefill:
        return ["--ipc", "host"]
    # Only a limit. In whole GiB, as a node's memory varies a little from boot to boot.
    return ["--shm-size", f"{max((facts.memory or 32 * GIB) // 2 // GIB, 1)}g"]


def engine_runtime(
    recipe: Recipe, model_path: str | None, facts: NodeFacts, gpus: Sequence[int], *, rdma: bool
) -> Runtime:
    basic, cache, resources = basic_runtime(facts), facts.cache, recipe.resources
    options = [*basic.options]
    options += _shared_memory(recipe, facts)
    options += ["--cpus", f"{resources.cpu:g}"] if resources.cpu else []
    options += ["--memory", str(resources.memory)] if resources.memory else []
    options += ["--gpus", f'"device={",".join(map(str, gpus))}"'] if gpus else []
    if rdma and facts.rdma_device_files:
        options += ["--device", "/dev/infiniband", "--cap-add", "IPC_LOCK"]
    if facts.docker.can_raise_limits:
        options += (word for limit in _RDMA_LIMITS for word in ("--ulimit", limit))
    options += bind(cache.home, HF_HOME)
    if model_path:
        options += bind(cache.hub, HF_HUB_CACHE)
        if all(facts.resolve(mount.target) != model_path for mount in recipe.mounts):
            options += path_mounts(model_path, facts)
    else:
        options += hub_mounts(facts)
    for mount in recipe.mounts:
        source, target = facts.resolve(mount.source), facts.resolve(mount.target)
        options += bind(source, target, read_only=mount.read_only)
    return Runtime(
        (*options, *recipe.docker_args),
        {**basic.env, **_CACHES},
        (*basic.folders, cache.home, cache.hub),
    )
