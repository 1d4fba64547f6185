"""The engines' own routers, which put several groups behind one URL."""

from collections.abc import Sequence
from dataclasses import dataclass

from launcher.engines.engine import Invocation, Requirement, Role
from launcher.engines.sglang import BOOTSTRAP_OFFSET


@dataclass(frozen=True)
class Upstream:
    role: Role
    url: str
    init_port: int


@dataclass(frozen=True)
class Router:
    default_image: str
    program: tuple[str, ...]
    disaggregation_flag: str
    needs_bootstrap_port: bool
    requirement: Requirement

    def invocation(
        self, upstreams: Sequence[Upstream], args: Sequence[str], host: str, port: int, metrics: int
    ) -> Invocation:
        argv = [*self.program, *args]
        if upstreams[0].role == "engine":
            argv += ["--worker-urls", *(upstream.url for upstream in upstreams)]
        else:
            argv.append(self.disaggregation_flag)
            for upstream in upstreams:
                argv += [f"--{upstream.role}", upstream.url]
                if upstream.role == "prefill" and self.needs_bootstrap_port:
                    argv.append(str(upstream.init_port + BOOTSTRAP_OFFSET))
        argv += ["--prometheus-port", str(metrics), "--host", host, "--port", str(port)]
        return Invocation(tuple(argv), {})


ROUTERS = {
    "vllm": Router(
        "vllm/vllm-router:latest",
        ("vllm-router",),
        "--vllm-pd-disaggregation",
        needs_bootstrap_port=False,
        requirement=Requirement(
            "vllm-router",
            "command -v vllm-router",
            "set [router] docker_image to an image with `pip install vllm-router`",
        ),
    ),
    "sglang": Router(
        "lmsysorg/sgl-model-gateway:latest",
        ("python3", "-m", "sglang_router.launch_router"),
        "--pd-disaggregation",
        needs_bootstrap_port=True,
        requirement=Requirement(
            "SGLang's router",
            "python3 -c 'import sglang_router'",
            "set [router] docker_image to an image with `pip install sglang-router`",
        ),
    ),
}
