"""Plans for clusters that exist only on paper, and published commands where they are at hand."""

import json
from dataclasses import replace
from pathlib import Path

from launcher.config.cluster import ClusterFile
from launcher.config.loaded import LoadedRecipe
from launcher.config.recipe import Recipe
from launcher.node.probe import assume_facts
from launcher.node.record import FoundContainer
from launcher.planning.cluster.survey import Survey
from launcher.planning.layout.planner import make_plan
from launcher.planning.recipe.reading import read_intent
from launcher.planning.recipe.secrets import read_secrets

PUBLISHED_FILE = Path(__file__).parents[2] / "shared/published-commands.json"
PUBLISHED = json.loads(PUBLISHED_FILE.read_text()) if PUBLISHED_FILE.exists() else []

RANK_FLAGS = (
    *("--nnodes", "--node-rank", "--master-addr", "--master-port", "--dist-init-addr"),
    *("--data-parallel-address", "--data-parallel-rpc-port", "--data-parallel-size-local"),
)
PLACEHOLDERS = {"<MODEL>": "org/model", "<NODE_IP>": "${LAUNCHER_NODE_IP}", "<IB_DEVICE>": "mlx5_0"}


def pasted(command):
    """A published command as recipe keys: less its program, rank and rendezvous flags."""
    argv = command["head_argv"]
    engine = "vllm" if argv[0] == "vllm" else "sglang"
    words, args = iter(argv[2 if engine == "vllm" else 3 :]), []
    for word in words:
        if word in RANK_FLAGS:
            next(words)
        else:
            args.append(PLACEHOLDERS.get(word, word))
    return {"engine": engine, "args": args}


def intent_of(name="chat", **keys):
    keys = {
        key: value for key, value in {"model": "org/model", **keys}.items() if value is not None
    }
    recipe = Recipe.model_validate({"name": name, **keys})
    return read_intent(LoadedRecipe(recipe, name, "base", Path("recipe.toml"), Path("/nowhere")))


def survey_of(*gpus, **node_keys):
    """Nodes n0, n1, ... with these numbers of GPUs."""
    nodes = [
        {"name": f"n{i}", "ssh_ip": f"gpu{i}", "ib_ip": f"10.0.{i // 250}.{i % 250 + 1}"}
        | {"gpus": count, **node_keys}
        for i, count in enumerate(gpus)
    ]
    file = ClusterFile.model_validate({"clusters": [{"name": "paper", "nodes": nodes}]})
    cluster = file.clusters[0]
    return Survey(cluster, file.init_port, {n.name: assume_facts(n, "ops") for n in cluster.nodes})


def plan_of(survey, name="chat", **keys):
    intent = intent_of(name, **keys)
    return make_plan(intent, read_secrets(intent, {}), survey, "1")


def with_running(survey, plan):
    """The same cluster, once the plan has started."""
    facts = dict(survey.facts)
    for container in plan.containers:
        spec, before = container.spec, facts[container.node.name]
        found = FoundContainer(
            spec.name,
            spec.name,
            spec.record,
            running=True,
            image=spec.image,
            command=spec.command,
            environment={**spec.env, **{name: s.value for name, s in spec.secrets.items()}},
        )
        facts[container.node.name] = replace(before, containers=(*before.containers, found))
    return replace(survey, facts=facts)
