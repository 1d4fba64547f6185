"""Real vLLM's own failures, each named with its node and its cause."""

import time

import pytest

from tests.testbed import models, real, wait_for

SLOW = 900
TWO_NODES = {**real.VLLM, "required_nodes": 2}


def failed_start(testbed, *options):
    result = testbed.launcher("serve", "smol", "--json", *options, timeout=SLOW)
    print(result.stderr)
    assert result.code == 1
    assert testbed.containers(running=True) == {}
    return result.json["findings"][0]


@pytest.fixture
def testbed(vllm_testbed):
    vllm_testbed.write_recipe("smol", **TWO_NODES)
    return vllm_testbed


def test_heads_that_do_not_divide(testbed):
    layout = ("--set", "tensor_parallel_size=2")
    assert "heads" in failed_start(testbed, *layout)["message"]
    assert testbed.containers() == {}  # it was refused before the start
    finding = failed_start(testbed, *layout, "--force")
    assert finding["code"] == "heads-not-divisible"
    assert "(9)" in finding["evidence"][0]


def test_gloo_on_loopback(testbed):
    finding = failed_start(testbed, "--set", "env.GLOO_SOCKET_IFNAME=lo")
    assert finding["code"] == "gloo-cannot-connect"
    assert finding["node"] in ("n0", "n1")


def test_a_silent_hang(testbed):
    finding = failed_start(testbed, "--set", "env.VLLM_HOST_IP=0.0.0.0", "--timeout", "75")
    assert finding["code"] == "start-stalled"
    assert " on n" in finding["message"]


def test_a_healthy_engine_that_its_first_request_kills(testbed):
    eager = [arg for arg in real.VLLM["args"] if not arg.startswith("-cc")] + ["--enforce-eager"]
    testbed.write_recipe("smol", **TWO_NODES | {"args": eager})
    finding = failed_start(testbed)
    assert finding["code"] == "rank-exited"
    assert "Error" in finding["evidence"][0]


def test_a_head_killed_while_loading_takes_its_worker_along(testbed):
    serve = testbed.start_launcher("serve", "smol")
    (head,) = wait_for(lambda: testbed[0].containers(running=True))
    wait_for(lambda: models.SMOLLM2 in testbed[0].logs(head), timeout=SLOW)
    testbed[0].docker("kill", head["Id"])
    killed = time.monotonic()
    report = next(line for line in serve.stderr if line.startswith("error:"))
    assert time.monotonic() - killed < 10
    assert "on n0 (rank 0)" in report and "was killed" in report
    assert serve.wait() == 1
    assert testbed.containers(running=True) == {}
