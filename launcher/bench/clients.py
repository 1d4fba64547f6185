"""The engines' own load clients: how each is started, and what its result file means."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from launcher.bench.scenarios import Workload, salted

# A client runs in an empty folder, where these files lie and `tokenizer` links to the model's.
RESULT_FILE = "result.json"
TOKENIZER = "tokenizer"
MEASURING = "Starting main benchmark run"  # both clients say so when the clock starts

Figures = dict[str, Any]


@dataclass(frozen=True)
class Target:
    """A deployment, as a client inside it sees it."""

    url: str
    model: str
    engine_flags: tuple[str, ...] = ()  # those that also tell the client how to tokenize
    has_pandas: bool = True


@dataclass(frozen=True)
class Load:
    workload: Workload
    conc: int
    requests: int
    seed: int  # new for every run, or a prefix cache would know the prompts

    @property
    def prompts(self) -> list[str]:
        dataset = self.workload.dataset
        return salted(dataset.prompts, self.requests, self.seed) if dataset else []


@dataclass(frozen=True)
class ClientRun:
    argv: tuple[str, ...]
    files: Mapping[str, str]


class Client(ABC):
    version_paths: tuple[str, ...]
    pause_seconds = 0.0  # between saying MEASURING and the first request
    _total_key: str
    _e2e_key: str

    @abstractmethod
    def command(self, target: Target, load: Load) -> ClientRun: ...

    def figures(self, result_file: str, requests: int) -> Figures:
        """The client's own numbers under our names. Its zeros stand for what it did not see."""
        result = json.loads(result_file)
        names = {
            "duration_s": "duration",
            "input_tokens": "total_input_tokens",
            "output_tokens": "total_output_tokens",
            "requests_per_s": "request_throughput",
            "tokens_per_s": "output_throughput",
            "total_tokens_per_s": self._total_key,
        }
        for ours, theirs in (("ttft", "ttft"), ("tpot", "tpot"), ("e2e", self._e2e_key)):
            names[f"{ours}_p50_ms"] = f"median_{theirs}_ms"
            names |= {f"{ours}_{s}_ms": f"{s}_{theirs}_ms" for s in ("mean", "p90", "p99")}
        completed = int(result["completed"])
        failed = int(result.get("failed", requests - completed))
        measured = {ours: result.get(theirs) for ours, theirs in names.items() if completed}
        return {
            "requests": completed + failed,
            "failed_requests": failed,
            **{name: value for name, value in measured.items() if value and math.isfinite(value)},
        }


def _shared_flags(target: Target, load: Load) -> dict[str, object]:
    return {
        "--base-url": target.url,
        "--tokenizer": TOKENIZER,
        "--max-concurrency": load.conc,
        "--num-prompts": load.requests,
        "--seed": load.seed,
        "--disable-tqdm": True,
    }


def _random_flags(workload: Workload) -> dict[str, object]:
    return {"--random-input-len": workload.isl, "--random-output-len": workload.osl}


def _words(flags: Mapping[str, object]) -> list[str]:
    return [flag if value is True else f"{flag}={value}" for flag, value in flags.items()]


def _conversations(load: Load) -> list[dict[str, object]]:
    """ShareGPT's shape. The answer only sets a length, and a flag overrides that."""
    return [{"conversations": [{"value": text}, {"value": "."}]} for text in load.prompts]


class VllmClient(Client):
    version_paths = ("/version",)
    _total_key = "total_token_throughput"
    _e2e_key = "e2el"

    def command(self, target: Target, load: Load) -> ClientRun:
        flags = _shared_flags(target, load) | {
            "--backend": "openai",
            "--model": target.model,
            "--ignore-eos": True,
            "--temperature": 0,
            # Its test request would put the first prompt into the prefix cache.
            "--ready-check-timeout-sec": 0,
            "--percentile-metrics": "ttft,tpot,itl,e2el",
            "--metric-percentiles": "90,99",
            "--save-result": True,
            "--result-filename": RESULT_FILE,
        }
        if target.url.startswith("https:"):
            flags["--insecure"] = True  # the certificate names the node, not this address
        files, osl = {}, load.workload.osl
        if not load.workload.dataset:
            flags |= {"--dataset-name": "random", **_random_flags(load.workload)}
        elif target.has_pandas:
            lines = (json.dumps({"prompt": prompt}) + "\n" for prompt in load.prompts)
            files["prompts.jsonl"] = "".join(lines)
            flags |= {"--dataset-name": "custom", "--dataset-path": "prompts.jsonl"}
            flags |= {"--custom-output-len": osl, "--skip-chat-template": True}
        else:
            files["prompts.json"] = json.dumps(_conversations(load))
            flags |= {"--dataset-name": "sharegpt", "--dataset-path": "prompts.json"}
            flags |= {"--sharegpt-output-len": osl, "--no-oversample": True}
        return ClientRun(("vllm", "bench", "serve", *_words(flags), *target.engine_flags), files)


# The client has had three names, and none has a flag like vLLM's --insecure.
_RUN_SGLANG_CLIENT = """\
import importlib.util, runpy, ssl, sys
if any(word.startswith("--base-url=https:") for word in sys.argv):
    ssl.create_default_context = ssl._create_unverified_context
    import requests
    send = requests.Session.send
    requests.Session.send = lambda *args, **options: send(*args, **{**options, "verify": False})
def exists(name):
    try:
        return importlib.util.find_spec(name)
    except ImportError:
        return False
newer = filter(exists, ["sglang.benchmark.server_traffic", "sglang.benchmark.serving"])
runpy.run_module(next(newer, "sglang.bench_serving"), run_name="__main__", alter_sys=True)
"""


class SglangClient(Client):
    version_paths = ("/server_info", "/get_server_info")
    pause_seconds = 1.0
    _total_key = "total_throughput"
    _e2e_key = "e2e_latency"

    def command(self, target: Target, load: Load) -> ClientRun:
        flags = _shared_flags(target, load) | {
            "--backend": "sglang-oai",
            "--model": TOKENIZER,  # it loads this one too, to look for a chat template
            "--served-model-name": target.model,
            # Its warm-up would put the first prompt into the prefix cache.
            "--warmup-requests": 0,
            "--output-file": RESULT_FILE,
        }
        files = {}
        if load.workload.dataset:
            files["prompts.jsonl"] = "".join(json.dumps(c) + "\n" for c in _conversations(load))
            flags |= {"--dataset-name": "custom", "--dataset-path": "prompts.jsonl"}
            flags["--sharegpt-output-len"] = load.workload.osl
        else:
            # Plain `random` downloads ShareGPT, and by default lengths vary from 1 upwards.
            flags |= {"--dataset-name": "random-ids", "--random-range-ratio": 1.0}
            flags |= _random_flags(load.workload)
        return ClientRun(("python3", "-c", _RUN_SGLANG_CLIENT, *_words(flags)), files)


CLIENTS: Mapping[str, Client] = {"vllm": VllmClient(), "sglang": SglangClient()}
