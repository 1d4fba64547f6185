"""What a recipe may ask of its router."""

from collections.abc import Iterator

from launcher.config.loaded import LoadedRecipe
from launcher.engines.flags import flag_name, meanings, read_flags
from launcher.engines.routers import ROUTERS
from launcher.errors import Finding, error

_RESERVED = {
    flag: fix
    for flags, fix in {
        "--host --port": "use the recipe's host and port keys",
        "--worker-urls --prefill --decode --pd-disaggregation --vllm-pd-disaggregation": (
            "remove it: it follows from replicas, [prefill] and [decode]"
        ),
        "--api-key": "use api_key_env, which the router then demands of every client",
        "--tls-cert-path --tls-key-path": "use [tls]",
        "--mini-lb": "remove it: that debugging router checks neither keys nor health",
    }.items()
    for flag in flags.split()
}


def check_router(loaded: LoadedRecipe, *, routed: bool) -> Iterator[Finding]:
    recipe, router = loaded.recipe, ROUTERS[loaded.recipe.engine]
    if not routed:
        return
    if recipe.tls and not router.tls_flags:
        yield error(
            "router-without-tls",
            f"{router.title} cannot serve HTTPS, and this recipe's URL would be its",
            'serve one replica; or drop [tls], set host = "127.0.0.1" and end TLS in a proxy there',
            where=loaded.where("tls"),
        )
    given: dict[str, tuple[str, str | int]] = {
        **{flag.name: ("args", flag.position) for flag in read_flags(recipe.router.args)},
        **{flag_name(key).replace("_", "-"): ("flags", key) for key in recipe.router.flags},
    }
    for name, path in given.items():
        if owned := meanings(name, _RESERVED):
            yield error(
                "reserved-flag",
                f"the router's {name} is the launcher's to set",
                _RESERVED[owned[0]],
                where=loaded.where("router", *path),
            )
