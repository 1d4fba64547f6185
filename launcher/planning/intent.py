"""What a recipe asks for, worked out as far as it can be without a cluster."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from launcher.config.folder import RecipeFolder
from launcher.config.loaded import LoadedRecipe
from launcher.config.lock import Lock, LockedModel
from launcher.config.recipe import Overrides, Recipe
from launcher.engines.catalog import ENGINES
from launcher.engines.engine import Engine, Role, Sizes
from launcher.engines.flags import flag_name, has_flag, read_flags, table_entry_as_words
from launcher.engines.routers import ROUTERS
from launcher.errors import BadInput, Finding, error, errors_in, warning
from launcher.node.probe import Interest, is_local_model
from launcher.planning.adoption import KeyPath, Layer, Settings
from launcher.planning.router_rules import check_router
from launcher.planning.staging.image_names import build_inputs, built_name, known_names

_SIZE_KEYS = ("tensor_parallel_size", "data_parallel_size", "pipeline_parallel_size")
_DEPLOYMENT_KEYS = ("model", "revision", "host", "port", "distributed_backend")
_HUB_ID = re.compile(r"[\w.-]+(/[\w.-]+)?(?<!\.gguf)")
# With one of these, a recipe has the engine look for its model elsewhere than in our cache.
_OWN_CACHE = {"HF_HOME", "HF_HUB_CACHE", "VLLM_USE_MODELSCOPE", "SGLANG_USE_MODELSCOPE"}

_OWN_DOCKER_OPTIONS = {
    ("--rm", "--restart", "--name", "--detach", "-d"): "remove it",
    ("--network", "--net", "--publish", "-p"): "remove it: containers share the node's network",
    ("--gpus",): "remove it: GPUs follow from the parallel sizes",
    ("--entrypoint",): "use the recipe's entrypoint key",
    ("--env", "-e"): "use [env], or secrets",
}


@dataclass(frozen=True)
class Process:
    """What one kind of container runs."""

    image: str
    args: tuple[str, ...]
    env: Mapping[str, str]


@dataclass(frozen=True)
class Pool:
    """Identical groups of engines."""

    role: Role
    replicas: int
    sizes: Sizes
    pipeline_is_open: bool  # the recipe left it to follow from required_nodes
    required_nodes: int | None
    hardware: str | None
    head: Process
    workers: Process


@dataclass(frozen=True)
class Intent:
    name: str
    loaded: LoadedRecipe
    engine: Engine
    model: str | None
    revision: str | None
    backend: str | None
    host: str | None
    port: int
    pools: tuple[Pool, ...]
    router: Process | None
    findings: tuple[Finding, ...]
    files: RecipeFolder = field(default_factory=RecipeFolder)
    builds: Mapping[str, str] = field(default_factory=dict)  # each built image's BASE_IMAGE
    lock: Lock | None = None

    @property
    def recipe(self) -> Recipe:
        return self.loaded.recipe

    @property
    def processes(self) -> list[Process]:
        engines = [process for pool in self.pools for process in (pool.head, pool.workers)]
        return [*engines, self.router] if self.router else engines

    @cached_property
    def model_source(self) -> Literal["hub", "path"] | None:
        """None for a model that the engine must find for itself."""
        model, head = self.model or "", self.pools[0].head
        if is_local_model(model):
            moved = (mount.target for mount in self.recipe.mounts if mount.target != mount.source)
            return None if any(f"{model}/".startswith(f"{t}/") for t in moved) else "path"
        elsewhere = _OWN_CACHE & head.env.keys() or has_flag(head.args, "--download-dir")
        return "hub" if _HUB_ID.fullmatch(model) and not elsewhere else None

    @property
    def locked_model(self) -> LockedModel | None:
        return self.lock.model(self.model, self.revision) if self.lock else None

    @property
    def pinned_commit(self) -> str | None:
        if self.locked_model:
            return self.locked_model.commit
        return self.revision if re.fullmatch(r"[0-9a-f]{40}", self.revision or "") else None

    @property
    def published_images(self) -> list[str]:
        """Those that are run as they are, and those that the Dockerfile starts from."""
        run = [process.image for process in self.processes if process.image not in self.builds]
        inputs = (each for base in self.builds.values() for each in build_inputs(self.files, base))
        return list(dict.fromkeys([*run, *inputs]))

    @property
    def interest(self) -> Interest:
        names = (name for image in self.published_images for name in known_names(image, self.lock))
        paths = [mount.source for mount in self.recipe.mounts]
        paths += [self.model] if self.model and self.model_source == "path" else []
        return Interest(
            (*self.builds, *names),
            self.model,
            self.pinned_commit or self.revision,
            tuple(paths),
            self.files.digest,
            tuple(file.name for file in self.locked_model.files) if self.locked_model else (),
        )


def read_intent(loaded: LoadedRecipe, name: str | None = None) -> Intent:
    """Raises BadInput with everything that is wrong with the recipe."""
    recipe, engine = loaded.recipe, ENGINES[loaded.recipe.engine]
    name = loaded.name if name is None else name
    findings = [*_check_name(name), *_check_docker_args(loaded), *_check_false_flags(loaded)]
    top = Settings(loaded, engine, findings)
    _set_written(top, recipe, (*_SIZE_KEYS, *_DEPLOYMENT_KEYS), ())
    layers = {
        "all": top.adopt(recipe.args, recipe.flags, ()),
        "head": top.adopt(recipe.head.args, recipe.head.flags, ("head",)),
        "workers": top.adopt(recipe.workers.args, recipe.workers.flags, ("workers",)),
    }
    roles: list[Role] = ["prefill", "decode"] if recipe.prefill else ["engine"]
    pools = tuple(_pool(role, top, layers) for role in roles)

    backend = top.values.get("distributed_backend")
    if backend == "ray" and not engine.supports_ray:
        findings.append(
            warning(
                "backend-ignored",
                f"{engine.title} ignores distributed_backend, and runs its ranks itself",
                "remove the key",
                where=loaded.where("distributed_backend"),
            )
        )
    if not (
        top.values.get("model") or recipe.entrypoint or has_flag(pools[0].head.args, "--config")
    ):
        findings.append(
            error(
                "no-model",
                "the recipe names no model",
                'add model = "ORG/NAME", or a path on the nodes',
                where=loaded.where(),
            )
        )
    for pool in pools:
        findings += _check_layout(pool, loaded, engine)
    routed = sum(pool.replicas for pool in pools) > 1
    findings += check_router(loaded, routed=routed)
    if errors_in(findings):
        raise BadInput(*dict.fromkeys(findings))
    intent = Intent(
        name,
        loaded,
        engine,
        top.values.get("model"),
        top.values.get("revision"),
        backend if engine.supports_ray else None,
        top.values.get("host"),
        top.values.get("port", 0),
        pools,
        _router(recipe) if routed else None,
        tuple(dict.fromkeys(findings)),
        loaded.files,
        lock=loaded.lock,
    )
    return intent if intent.files.dockerfile is None else _with_built_images(intent)


def _with_built_images(intent: Intent) -> Intent:
    """A router runs a built image only if it shares the engines' own."""
    bases = (process.image for pool in intent.pools for process in (pool.head, pool.workers))
    names = {base: built_name(intent.files, base) for base in bases}

    def built(process: Process) -> Process:
        return replace(process, image=names.get(process.image, process.image))

    return replace(
        intent,
        pools=tuple(replace(p, head=built(p.head), workers=built(p.workers)) for p in intent.pools),
        router=intent.router and built(intent.router),
        builds={name: base for base, name in names.items()},
    )


def why_not_across(sizes: Sizes, nodes: int, engine: Engine) -> str | None:
    if sizes.gpus < nodes:
        return f"{sizes.gpus} GPUs cannot fill {nodes} nodes"
    if sizes.gpus % nodes:
        return f"{sizes.gpus} GPUs cannot be spread evenly over {nodes} nodes"
    return engine.why_not_across(sizes, nodes)


def _set_written(settings: Settings, table: Any, keys: Sequence[str], path: KeyPath) -> None:
    for key in keys:
        if key in table.model_fields_set and (value := getattr(table, key)):
            settings.set(key, value, f"{key} = {value}", (*path, key))


def _pool(role: Role, top: Settings, layers: Mapping[str, Layer]) -> Pool:
    recipe = top.loaded.recipe
    table = {"prefill": recipe.prefill, "decode": recipe.decode}.get(role)
    own = Settings(top.loaded, top.engine, top.findings)
    shared_layers, shared_tables = [layers["all"]], []
    if table:
        _set_written(own, table, _SIZE_KEYS, (role,))
        shared_layers.append(own.adopt(table.args, table.flags, (role,)))
        shared_tables.append(table)
        for key in own.values.keys() & set(_DEPLOYMENT_KEYS):
            top.set(key, own.values[key], f"the {key} in [{role}]", (role,))

    def process(ranks: str) -> Process:
        tables: list[Recipe | Overrides] = [recipe, *shared_tables, getattr(recipe, ranks)]
        images = [top.engine.default_image, *(t.docker_image for t in tables if t.docker_image)]
        env = {name: value for t in tables for name, value in t.env.items()}
        return Process(images[-1], _merged([*shared_layers, layers[ranks]]), env)

    head, values = process("head"), top.values | own.values
    return Pool(
        role,
        table.replicas if table else recipe.replicas,
        Sizes(
            values.get("tensor_parallel_size", 1),
            values.get("pipeline_parallel_size", 1),
            values.get("data_parallel_size", 1),
            values.get("prefill_context_parallel_size", 1),
            data_inside_tensor=has_flag(head.args, "--enable-dp-attention"),
        ),
        pipeline_is_open="pipeline_parallel_size" not in values,
        required_nodes=(table and table.required_nodes) or recipe.required_nodes,
        hardware=table.hardware if table else None,
        head=head,
        workers=process("workers"),
    )


def _merged(layers: Sequence[Layer]) -> tuple[str, ...]:
    """A later table's flag replaces an earlier one's, and comes later, so that it wins."""
    words: list[str] = []
    for position, layer in enumerate(layers):
        replaced = {name for later in layers[position + 1 :] for name in later.flags}
        words += layer.args
        words += (w for name, flag in layer.flags.items() if name not in replaced for w in flag)
    return tuple(words)


def _router(recipe: Recipe) -> Process:
    table = recipe.router
    flags = (word for entry in table.flags.items() for word in table_entry_as_words(*entry))
    image = table.docker_image or ROUTERS[recipe.engine].default_image
    return Process(image, (*table.args, *flags), table.env)


def _check_name(name: str) -> Iterator[Finding]:
    if not name.strip() or not name.isprintable() or len(name) > 200:
        yield error(
            "bad-name",
            f"{name[:200]!r} cannot name a deployment",
            "give --name up to 200 printable characters",
        )


def _check_layout(pool: Pool, loaded: LoadedRecipe, engine: Engine) -> Iterator[Finding]:
    if not (nodes := pool.required_nodes):
        return
    options = [pool.sizes] + [replace(pool.sizes, pipeline=nodes)] * pool.pipeline_is_open
    problems = [why_not_across(sizes, nodes, engine) for sizes in options]
    if all(problems):
        yield error(
            "bad-layout",
            f"{problems[-1]} ({options[-1]})",
            "change required_nodes, or the parallel sizes",
            where=loaded.where("required_nodes"),
        )


def _check_false_flags(loaded: LoadedRecipe) -> Iterator[Finding]:
    for key, value in loaded.recipe.flags.items():
        if value is False:
            yield warning(
                "false-flag",
                f"{key} = false only leaves {flag_name(key)} out, so the engine's default applies",
                f"to turn a default off, write no-{key} = true",
                where=loaded.where("flags", key),
            )


def _check_docker_args(loaded: LoadedRecipe) -> Iterator[Finding]:
    for flag in read_flags(loaded.recipe.docker_args):
        for options, fix in _OWN_DOCKER_OPTIONS.items():
            if flag.name in options:
                yield error(
                    "reserved-docker-option",
                    f"docker_args has {flag.name}, which the launcher must decide",
                    fix,
                    where=loaded.where("docker_args", flag.position),
                )
