"""The engines' own routers, which put several groups behind one URL."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

from launcher.engines.engine import (
    API_KEY,
    TLS_CERT_FILE,
    TLS_KEY_FILE,
    Invocation,
    Requirement,
    Role,
    python_has,
)
from launcher.engines.flags import has_flag
from launcher.engines.sglang import BOOTSTRAP_OFFSET

# As shipped, a router takes 30 s to start and minutes to notice that a replica died or returned.
_PROMPT = {
    "--policy": "round_robin",
    "--worker-startup-check-interval": "1",
    "--worker-startup-timeout-secs": "86400",  # the launcher is the judge of a slow start
    "--health-check-interval-secs": "2",
    "--health-failure-threshold": "2",
    "--health-success-threshold": "1",
    "--cb-timeout-duration-secs": "2",
    "--cb-success-threshold": "1",
    "--prometheus-host": "127.0.0.1",
}


@dataclass(frozen=True)
class Upstream:
    role: Role
    url: str
    init_port: int


@dataclass(frozen=True)
class Front:
    """What a router is told."""

    upstreams: Sequence[Upstream]
    args: Sequence[str]
    host: str
    port: int
    metrics_port: int
    tls: bool
    api_key: bool

    @property
    def disaggregated(self) -> bool:
        return self.upstreams[0].role != "engine"


class Router(ABC):
    title: str
    default_image: str
    program: tuple[str, ...]
    requirement: Requirement
    defaults: Mapping[str, str]  # flags that [router] may override
    tls_flags: tuple[str, ...] = ()  # none where it cannot serve HTTPS

    def invocation(self, front: Front) -> Invocation:
        defaults = {**self.defaults, "--prometheus-port": str(front.metrics_port)}
        argv = [*self.program]
        for flag, value in defaults.items():
            # The binary in vllm-router's image refuses a flag that is given twice.
            argv += [] if has_flag(front.args, flag) else [flag, value]
        argv += front.args
        if front.disaggregated:
            argv += self._pool_flags(front.upstreams)
        else:
            argv += ["--worker-urls", *(upstream.url for upstream in front.upstreams)]
        argv += self.tls_flags if front.tls else ()
        argv += ["--host", front.host, "--port", str(front.port)]
        return self._guarded(tuple(argv), front) if front.api_key else Invocation(tuple(argv), {})

    @abstractmethod
    def takes_back(self, role: str) -> bool:
        """Whether a group that was removed from the running router can be added again."""

    @abstractmethod
    def _pool_flags(self, upstreams: Sequence[Upstream]) -> list[str]: ...

    @abstractmethod
    def _guarded(self, argv: tuple[str, ...], front: Front) -> Invocation:
        """Demands the key of every client, without the key on a command line."""


# vllm-router's --api-key demands nothing, and is added to every request. Instead the router has
# each client's key checked by the replicas. Its binary reads their URLs from a variable; its
# Python package only takes them as an argument. Prefill and decode are sent OPENAI_API_KEY.
_START_VLLM_ROUTER = f"""\
import os, sys
os.environ["OPENAI_API_KEY"] = os.environ["{API_KEY}"]
try:
    import vllm_router_rs
except ImportError:
    os.execvp(sys.argv[1], sys.argv[1:])
from vllm_router.launch_router import launch_router, parse_router_args
args = parse_router_args(sys.argv[2:])
args.api_key_validation_urls = os.environ["API_KEY_VALIDATION_URLS"].split(",")
launch_router(args)
"""


class VllmRouter(Router):
    title = "vllm-router"
    default_image = "vllm/vllm-router:v0.1.17"
    program = ("vllm-router",)
    requirement = Requirement(
        "vllm-router",
        "command -v vllm-router",
        "set [router] docker_image to an image with `pip install vllm-router`",
    )
    # Fewer failures than a request has tries, so that its last ones go to another replica.
    defaults = MappingProxyType(_PROMPT | {"--cb-failure-threshold": "2"})

    def takes_back(self, role: str) -> bool:
        return role == "engine"

    def _pool_flags(self, upstreams: Sequence[Upstream]) -> list[str]:
        pools = (word for each in upstreams for word in (f"--{each.role}", each.url))
        return ["--vllm-pd-disaggregation", *pools]

    def _guarded(self, argv: tuple[str, ...], front: Front) -> Invocation:
        judges = ",".join(f"{upstream.url}/v1/models" for upstream in front.upstreams)
        prelude = ("python3", "-c", _START_VLLM_ROUTER)
        return Invocation(argv, {"API_KEY_VALIDATION_URLS": judges}, prelude)


_START_SGLANG_ROUTER = f"""\
import os, runpy, sys
sys.argv = [*sys.argv[3:], "--api-key=" + os.environ["{API_KEY}"]]
runpy.run_module(sys.argv[0], run_name="__main__")
"""


class SglangRouter(Router):
    title = "SGLang's router"
    default_image = "lmsysorg/sgl-model-gateway:v0.3.2"
    program = ("python3", "-m", "sglang_router.launch_router")
    requirement = Requirement(
        "SGLang's router",
        python_has("sglang_router"),
        "set [router] docker_image to an image with `pip install sglang-router`",
    )
    # SGLang's /health waits up to 20 s for a token. The circuit breaker keeps its threshold,
    # since this router counts a client's bad request against the replica.
    defaults = MappingProxyType(_PROMPT | {"--health-check-timeout-secs": "25"})
    tls_flags = ("--tls-cert-path", TLS_CERT_FILE, "--tls-key-path", TLS_KEY_FILE)

    def takes_back(self, role: str) -> bool:
        return True

    def _pool_flags(self, upstreams: Sequence[Upstream]) -> list[str]:
        flags = ["--pd-disaggregation"]
        for each in upstreams:
            flags += [f"--{each.role}", each.url]
            flags += [str(each.init_port + BOOTSTRAP_OFFSET)] if each.role == "prefill" else []
        return flags

    def _guarded(self, argv: tuple[str, ...], front: Front) -> Invocation:
        return Invocation(argv, {}, ("python3", "-c", _START_SGLANG_ROUTER))


ROUTERS: Mapping[str, Router] = {"vllm": VllmRouter(), "sglang": SglangRouter()}
