"""`bench` and `compare` on the stand-in engine, whose load client sends real requests."""

import csv
import json
import signal
from pathlib import Path

import pytest

from tests.testbed import Gpu, images, wait_for

SWEEP = """
    [[bench]]
    isl = 8
    osl = 4
    conc_list = [1, 2]
"""
SLOW = {"STANDIN_TOKEN_SECONDS": "0.05"}


def rows(testbed, out="bench-results"):
    path = testbed.work / out / "results.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def clients_own(testbed, point):
    """The stand-in client's result file, which may have no key that the real one lacks."""
    own = json.loads((testbed.work / "bench-results" / point["client_file"]).read_text())
    real = Path(__file__).parents[1] / f"unit/captured/{point['engine']}-bench.json"
    assert own.keys() <= json.loads(real.read_text()).keys()
    return own


def deployments(testbed):
    containers = (c for some in testbed.containers().values() for c in some)
    return {c["Config"]["Labels"]["launcher.deployment"] for c in containers}


def clients(node):
    return [line for line in node.processes() if "--max-concurrency" in str(line)]


def test_a_sweep_outlives_a_failing_variant_and_reports_the_best_point(testbed):
    variants = """
        [acceptance]
        max_failed_requests = 0
        [override_broken.env]
        STANDIN_DIE_AFTER = "0"
        [override_wide]
        tensor_parallel_size = 4
    """
    testbed.write_recipe("chat", SWEEP + variants, env=SLOW)
    testbed[1].set_gpus([Gpu(), Gpu(power="[N/A]")])

    result = testbed.launcher("bench", "chat", "--rounds", "3")

    assert result.code == 1, result.stderr
    one, two, failure, *wide = rows(testbed)
    assert (failure["status"], failure["variant"]) == ("failed", "override_broken")
    assert failure["findings"][0]["node"] == "n0"
    out = testbed.work / "bench-results"
    assert "CUDA out of memory" in (out / failure["log_file"]).read_text()
    assert [(p["conc"], p["requests"], p["accepted"]) for p in (one, two)] == [
        (1, 3, True),
        (2, 6, True),
    ]
    assert (one["watts"], one["hardware"], one["layout"]) == (71.5, Gpu().name, "TP 1")
    assert one["joules_per_token"] == pytest.approx(71.5 * one["duration_s"] / 12)
    assert one["engine_version"] == "0.0.0+standin"
    assert [(p["gpus"], p["layout"], "watts" in p) for p in wide] == [
        (4, "TP 4 on 2 nodes", False)
    ] * 2
    own = clients_own(testbed, wide[0])
    assert wide[0]["tokens_per_s_per_gpu"] == own["output_throughput"] / 4
    assert wide[0]["tokens_per_s_per_user"] == 1000 / own["median_tpot_ms"]
    with (out / "results.csv").open() as file:
        assert [row["conc"] for row in csv.DictReader(file)] == ["1", "2", "", "1", "2"]
    assert "\n  launcher serve chat:base\n" in result.stdout
    assert "launcher logs" not in result.stderr
    assert "launcher serve chat:base" in (out / "report.html").read_text()
    assert testbed.containers() == {}


def test_a_killed_sweep_leaves_no_load_and_a_rerun_finishes_it(testbed):
    testbed.write_recipe("chat", SWEEP, env=SLOW, tensor_parallel_size=2)
    testbed.write_recipe("other")
    testbed.launcher("serve", "other", "--name", "chat", "--node", "n3", check=True)
    sweep = ("bench", "chat", "--rounds", "2")
    endless = "bench=[{isl=8,osl=4,conc_list=[1]},{isl=8,osl=8000,conc_list=[1]}]"
    process = testbed.start_launcher(*sweep, "--set", endless)
    wait_for(lambda: rows(testbed) and "len=8000" in str(clients(testbed[0])), timeout=60)
    rival = testbed.launcher(*sweep)
    assert (rival.code, "another `bench`" in rival.stderr) == (2, True)

    process.kill()

    wait_for(lambda: not clients(testbed[0]))
    (first,) = rows(testbed)
    assert len(deployments(testbed)) == 2
    rerun = testbed.launcher(*sweep, check=True)
    assert "nothing to change" in rerun.stderr
    assert rows(testbed)[0] == first
    assert [row["conc"] for row in rows(testbed)] == [1, 2]
    assert deployments(testbed) == {"chat"}
    assert "measured already" in testbed.launcher(*sweep, check=True).stderr
    assert len(rows(testbed)) == 2


def test_a_running_twin_is_searched_with_unseen_prompts_and_left_running(testbed):
    body = """
        [[bench]]
        dataset = "prompts.jsonl"
        osl = 8
        [acceptance]
        max_failed_requests = 0
    """
    env = {**SLOW, "STANDIN_CAPACITY": "3"}
    testbed.write_recipe("chat", body, env=env, tensor_parallel_size=2, api_key_env="KEY")
    testbed.write("recipes/chat/prompts.jsonl", '{"prompt": "one"}\n{"prompt": "two"}\n')
    secret = {"env": {"KEY": "sesame-open"}}
    url = testbed.launcher("serve", "chat", "--node", "n1", check=True, **secret).stdout.strip()
    before = testbed.containers()["n1"][0]["Id"]

    arguments = ("bench", "chat", "--node", "n1", "--search", "--rounds", "1", "--json")
    found = testbed.launcher(*arguments, check=True, **secret).json

    assert [(p["conc"], p["accepted"]) for p in rows(testbed)] == [
        (1, True),
        (2, True),
        (4, False),
        (3, True),
    ]
    assert found["scenarios"][0]["highest_accepted"] == {"chat:base": 3}
    assert [c["Id"] for c in testbed.containers(running=True)["n1"]] == [before]
    state = json.loads(testbed.http(url.replace("/v1", "/standin/state"))[1])
    prompts = [r["body"]["prompt"] for r in state["requests"] if r["body"].get("ignore_eos")]
    assert len(set(prompts)) == len(prompts) > 10


def test_sglang_is_measured_until_a_worker_dies_and_its_key_stays_hidden(testbed):
    body = SWEEP.replace("[1, 2]", "[1]") + SWEEP.replace("osl = 4", "osl = 8000")
    keys = {"engine": "sglang", "image": images.STANDIN_NO_ENTRYPOINT, "api_key_env": "KEY"}
    testbed.write_recipe("chat", body, env=SLOW, tensor_parallel_size=4, **keys)
    process = testbed.start_launcher("bench", "chat", "--rounds", "1", env={"KEY": "sesame-open"})
    wait_for(lambda: "len=8000" in str(clients(testbed[0])), timeout=60)
    assert "sesame-open" not in str(testbed[0].processes())

    testbed[1].docker("kill", testbed[1].containers()[0]["Id"])

    assert process.wait(60) == 1
    point, failure = rows(testbed)
    assert (point["engine"], point["output_tokens"]) == ("sglang", 4)
    assert clients_own(testbed, point)["server_info"]["api_key"] == "[secret]"
    assert failure["findings"][0]["node"] == "n1"
    files = (path for path in (testbed.work / "bench-results").rglob("*") if path.is_file())
    assert not [path for path in files if "sesame-open" in path.read_text()]
    assert testbed.containers() == {}


def test_an_interrupt_stops_the_deployment(testbed):
    testbed.write_recipe("chat", SWEEP, env={"STANDIN_TOKEN_SECONDS": "0.5"})
    process = testbed.start_launcher("bench", "chat")
    wait_for(lambda: clients(testbed[0]), timeout=60)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    assert testbed.containers() == {}


def test_a_scenario_beyond_the_models_context_starts_nothing(testbed):
    testbed.write_recipe("chat", SWEEP + "[[override_long.bench]]\nisl = 8000\nosl = 1000\n")
    result = testbed.launcher("bench", "chat", "--json")
    assert (result.code, result.json["findings"][0]["code"]) == (2, "scenario-too-long")
    assert "starting" not in result.stderr


def test_compare_serves_in_turn_or_side_by_side_and_fails_other_answers(testbed):
    variants = """
        [override_close.env]
        STANDIN_LOGPROB = "-0.6"
        [override_other.env]
        STANDIN_ANSWER = "Hello from another model."
    """
    testbed.write_recipe("chat", variants, tensor_parallel_size=2)
    testbed.write("prompts.txt", "Good morning\n")
    compare = ("compare", "--prompts", "prompts.txt", "chat")

    close = testbed.launcher(*compare, "chat:override_close", "--node", "n0", "--json", check=True)
    other = testbed.launcher(*compare, "chat:override_other")

    assert "in turn" in close.stderr
    assert (close.json["match"], close.json["agreement"]) == (True, 1)
    assert close.json["max_logprob_difference"] == pytest.approx(0.1)
    assert (other.code, "in turn" in other.stderr) == (1, False)
    assert "at 2: ' the' against ' another'" in other.stdout
    assert testbed.containers() == {}
