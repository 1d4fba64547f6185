"""`bench` and `compare` with the real engines and their real load clients."""

import json
import shutil
from pathlib import Path

import pytest

from tests.testbed import layers, models, real, standin, wait_for
from tests.testbed.cache import check
from tests.testbed.debian import SITE_PACKAGES

TWO_NODES = "[override_two]\nrequired_nodes = 2\n"
TINY = "[[bench]]\nisl = 16\nosl = 4\nconc_list = [2]\n"
MINUTES = 900
# vLLM compiles a kernel to rank log-probabilities, and dies of it in an image with no compiler.
SCORING = real.VLLM | {"env": real.VLLM["env"] | {"TORCHDYNAMO_SUPPRESS_ERRORS": "1"}}


def rows(testbed):
    path = testbed.work / "bench-results/results.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def clients_own(testbed, point):
    return json.loads((testbed.work / "bench-results" / point["client_file"]).read_text())


def with_extras(node, recipe):
    """The recipe, with the node's ~/extras ahead of the image's packages."""
    if recipe is real.SGLANG:  # its client imports this for MMMU, and the CPU image lacks it
        (node.home_dir / "extras").mkdir(exist_ok=True)
        (node.home_dir / "extras/datasets.py").write_text("load_dataset = None\n")
    env = {**recipe["env"], "PYTHONPATH": "/extras"}
    return recipe | {"env": env, "mounts": ["~/extras:/extras:ro"]}


def test_a_vllm_sweep_survives_a_kill_and_keeps_the_clients_figures(vllm_testbed):
    testbed, sweep = vllm_testbed, ("bench", "chat", "--rounds", "2")
    testbed.write_recipe("chat", TINY + TWO_NODES, **real.VLLM)
    process = testbed.start_launcher(*sweep)
    wait_for(
        lambda: process.poll() is not None or (rows(testbed) and testbed[1].containers()), MINUTES
    )
    process.kill()
    (before,) = rows(testbed)
    assert before["status"] == "measured", before

    testbed.launcher(*sweep, check=True, timeout=MINUTES)

    one, two = rows(testbed)
    assert one == before
    assert (one["layout"], two["layout"]) == ("TP 1", "TP 1, PP 2 on 2 nodes")
    for point in (one, two):
        own = clients_own(testbed, point)
        assert (point["requests"], point["failed_requests"], point["output_tokens"]) == (4, 0, 16)
        assert point["tokens_per_s"] == own["output_throughput"]
        assert point["tokens_per_s_per_user"] == 1000 / own["median_tpot_ms"]
        for ours, theirs in (("ttft", "ttft"), ("tpot", "tpot"), ("e2e", "e2el")):
            for rank in ("mean", "p90", "p99"):
                assert point[f"{ours}_{rank}_ms"] == own[f"{rank}_{theirs}_ms"]
        assert point["engine_version"].startswith(layers.VLLM_VERSION)
        assert not {"gpus", "tokens_per_s_per_gpu", "watts"} & point.keys()
    assert testbed.containers() == {}


def test_sglang_is_measured_by_its_own_client(make_testbed):
    testbed = make_testbed(real.nodes(real.SGLANG, 1))
    testbed.write_recipe("chat", TINY, **with_extras(testbed[0], real.SGLANG))
    testbed.launcher("bench", "chat", "--rounds", "2", check=True, timeout=MINUTES)
    (point,) = rows(testbed)
    assert (point["failed_requests"], point["output_tokens"]) == (0, 16)
    assert point["e2e_p99_ms"] == clients_own(testbed, point)["p99_e2e_latency_ms"]
    assert point["engine_version"] == layers.SGLANG_VERSION


@pytest.mark.parametrize("newest", [False, True])
@pytest.mark.parametrize("recipe", [real.VLLM, real.SGLANG], ids=["vllm", "sglang"])
def test_a_real_client_takes_a_dataset_a_key_and_tls(make_testbed, recipe, newest):
    """The server is the stand-in, in the real image: only the client is under test."""
    testbed, engine = make_testbed(real.nodes(recipe, 1)), recipe.get("engine", "vllm")
    extras = testbed[0].home_dir / "extras"
    if newest:
        check("cp", "--archive", "--link", layers.newest(engine) / SITE_PACKAGES, extras)
    shutil.copytree(Path(standin.__file__).parent, extras / "standin")
    certificate = "-keyout key.pem -out cert.pem -subj /CN=n0 -addext subjectAltName=IP:10.10.0.10"
    testbed.operator.run(f"openssl req -x509 -newkey rsa:2048 -nodes {certificate}", check=True)
    testbed.write("recipes/chat/p.jsonl", '{"prompt": "Tell me about the sea, please."}\n')
    server = ["python3", "-c", f"from standin.engine import main; main('{engine}')"]
    keys = with_extras(testbed[0], recipe) | {
        "entrypoint": server + ["serve"] * (engine == "vllm"),
        "api_key_env": "KEY",
        "tls": {"cert": "../../cert.pem", "key": "../../key.pem"},
    }
    testbed.write_recipe("chat", TINY.replace("isl = 16", 'dataset = "p.jsonl"'), **keys)

    testbed.launcher("bench", "chat", check=True, timeout=MINUTES, env={"KEY": "sesame-open"})

    (point,) = rows(testbed)
    assert (point["requests"], point["failed_requests"]) == (20, 0)
    assert point["tpot_p50_ms"] > 0 and point["e2e_p99_ms"] > point["ttft_p99_ms"]
    assert "sesame-open" not in json.dumps(clients_own(testbed, point))


def test_compare_passes_one_node_against_two(vllm_testbed):
    vllm_testbed.write_recipe("chat", TWO_NODES, **SCORING)
    arguments = ("compare", "chat", "chat:override_two", "--max-tokens", "8", "--json")
    found = vllm_testbed.launcher(*arguments, check=True, timeout=MINUTES).json
    assert (found["match"], found["agreement"]) == (True, 1)
    assert found["max_logprob_difference"] < 0.001


def test_compare_fails_two_models(make_testbed):
    testbed = make_testbed(real.nodes(real.VLLM, models=(models.SMOLLM2, models.DISTILGPT2)))
    testbed.write_recipe("chat", f'[override_gpt]\nmodel = "{models.DISTILGPT2}"\n', **SCORING)
    arguments = ("compare", "chat", "chat:override_gpt", "--max-tokens", "8", "--json")
    result = testbed.launcher(*arguments, timeout=MINUTES)
    assert (result.code, result.json["findings"][0]["code"]) == (1, "answers-differ")
    assert result.json["agreement"] < 0.5
    assert testbed.containers() == {}
