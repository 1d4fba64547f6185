"""The engines that a recipe can name."""

from launcher.engines.engine import Engine
from launcher.engines.sglang import Sglang
from launcher.engines.vllm import Vllm

ENGINES: dict[str, Engine] = {engine.name: engine for engine in (Vllm(), Sglang())}
