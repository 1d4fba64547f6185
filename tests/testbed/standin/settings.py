"""The command line, read and checked as the real engines do. Unknown flags are ignored."""

import json
import os

from .faults import die

VLLM_FLAGS = {
    "tp": "--tensor-parallel-size -tp",
    "pp": "--pipeline-parallel-size -pp",
    "dp": "--data-parallel-size -dp",
    "pcp": "--prefill-context-parallel-size -pcp",
    "nodes": "--nnodes -n",
    "rank": "--node-rank -r",
    "backend": "--distributed-executor-backend -dpb",
    "rpc-port": "--data-parallel-rpc-port -dpp",
}
SGLANG_FLAGS = {
    "model": "--model-path --model",
    "tp": "--tp-size --tensor-parallel-size --tp",
    "pp": "--pp-size --pipeline-parallel-size",
    "dp": "--dp-size --data-parallel-size --dp",
    "nodes": "--nnodes",
    "rank": "--node-rank",
    "dist-init-addr": "--nccl-init-addr",
}


def _flags(words, aliases):
    """Each flag's values; the last occurrence wins. Leading positionals are under ""."""
    names = {flag: name for name, flags in aliases.items() for flag in flags.split()}
    values = []
    found = {"": values}
    for word in words:
        if word.startswith("-") and word.lstrip("-")[:1].isalpha():
            flag, equals, value = word.partition("=")
            flag = flag.replace("_", "-")
            # Both engines silently ignore --config=FILE.
            name = "ignored" if flag == "--config" and equals else names.get(flag, flag.lstrip("-"))
            values = found[name] = [value] if equals else []
        else:
            values.append(word)
    return found


def _yaml_words(path):
    """A flat YAML mapping (or the same as JSON), as command-line words."""
    if not path.endswith((".yaml", ".yml")):
        die(f"ValueError: Config file must be YAML format, got: {path}")
    with open(path) as file:
        text = file.read()
    if text.lstrip().startswith("{"):
        pairs = json.loads(text).items()
    else:
        rows = [line.partition(":") for line in text.splitlines() if not line.startswith("#")]
        pairs = [(key.strip("\"' "), _scalar(value.strip())) for key, colon, value in rows if colon]
    return [f"--{key}={value}" for key, value in pairs]


def _scalar(text):
    return json.loads(text) if text.startswith('"') else text.strip("'")


class Settings:
    def __init__(self, engine, words):
        self.engine = engine
        self.vllm = engine == "vllm"
        if self.vllm:
            if words[:1] != ["serve"]:
                die(f"vllm: error: argument subparser: invalid choice: {''.join(words[:1])!r}", 2)
            words = words[1:]
        aliases = VLLM_FLAGS if self.vllm else SGLANG_FLAGS
        self.flags = _flags(words, aliases)
        if config := self.text("config"):
            self.flags = _flags(_yaml_words(config), aliases) | self.flags
        self.tp, self.pp, self.dp = (self.number(name, 1) for name in ("tp", "pp", "dp"))
        self.nodes, self.rank = self.number("nodes", 1), self.number("rank", 0)
        self.headless = "headless" in self.flags
        self.ray = self.vllm and self.text("backend") == "ray"
        self.host_ip = os.environ.get(f"{engine.upper()}_HOST_IP", "0.0.0.0")
        if self.vllm:
            self._read_vllm()
        else:
            self._read_sglang()
        self.names = self.flags.get("served-model-name") or [self.model]
        if not 0 <= self.rank < self.nodes:
            die(f"ValueError: node_rank {self.rank} must be less than nnodes {self.nodes}.")

    def text(self, name, default=None):
        return (self.flags.get(name) or [default])[0]

    def number(self, name, default):
        try:
            return int(self.text(name, default))
        except ValueError:
            die(f"error: argument --{name}: invalid int value: {self.text(name)!r}", 2)

    def _read_vllm(self):
        self.model, *extra = self.flags[""] or [self.text("model", "Qwen/Qwen3-0.6B")]
        if extra:
            die(f"vllm: error: unrecognized arguments: {' '.join(extra)}", 2)
        if self.flags[""] and "model" in self.flags:
            die(f"vllm: error: unrecognized arguments: {self.model}", 2)
        self.host, self.port = self.text("host", "0.0.0.0"), self.number("port", 8000)
        self.master = self.text("master-addr", "127.0.0.1"), self.number("master-port", 29501)
        self.keys = self.flags.get("api-key") or os.environ.get("VLLM_API_KEY", "").split()
        self.pooling = self.text("runner") == "pooling" or self.text("convert") == "embed"
        self.world = self.tp * self.pp * self.dp * self.number("pcp", 1)
        if self.ray and self.nodes > 1:
            die("ValueError: nnodes > 1 can only be set when distributed executor backend is mp.")
        if self.world % self.nodes:
            die(
                f"ValueError: --nnodes ({self.nodes}) must evenly divide the total world size "
                f"({self.world})."
            )

    def _read_sglang(self):
        self.model = self.text("model")
        if self.flags[""] or self.headless:
            stray = " ".join(self.flags[""]) or "--headless"
            die(f"launch_server.py: error: unrecognized arguments: {stray}", 2)
        if not self.model:
            die("launch_server.py: error: the following arguments are required: --model-path", 2)
        self.host, self.port = self.text("host", "127.0.0.1"), self.number("port", 30000)
        address, _, port = self.text("dist-init-addr", "127.0.0.1:29501").rpartition(":")
        self.master = address, int(port)
        self.keys = self.flags.get("api-key", [])
        self.pooling = "is-embedding" in self.flags
        replicas = 1 if "enable-dp-attention" in self.flags else self.dp
        self.world = self.tp * self.pp * replicas
        if self.tp * self.pp % self.nodes:
            die("AssertionError: tp_size must be divisible by number of nodes")
        if replicas > 1 and self.nodes > 1:
            die("AssertionError: multi-node data parallel is not supported unless dp attention!")
