"""Real vLLM and SGLang, served by the real command."""

import json

from tests.testbed import NodeSpec, images, models, real

SLOW = 900
PROMPT = {"prompt": "The capital of France is", "max_tokens": 16, "temperature": 0}


def greedy(testbed, served):
    status, text = testbed.http(
        f"{served['url']}/completions", {"model": served["model"], **PROMPT}, timeout=120
    )
    assert status == 200, text
    return json.loads(text)["choices"][0]["text"]


def test_vllm_answers_alike_on_one_node_and_on_two(vllm_testbed):
    testbed, answers = vllm_testbed, []
    testbed.write_recipe("smol", **real.VLLM)
    for nodes in (1, 2):
        serve = ("serve", "smol", "--json", "--set", f"required_nodes={nodes}")
        served = testbed.launcher(*serve, timeout=SLOW, check=True).json
        assert len(served["containers"]) == nodes
        answers.append(greedy(testbed, served))
    assert answers[0] == answers[1]
    assert "Paris" in answers[0]

    # vLLM's own health check stays green without its worker.
    (worker,) = testbed[1].containers()
    testbed[1].docker("kill", worker["Id"])
    assert testbed.http(served["url"].replace("/v1", "/health"))[0] == 200
    status = testbed.launcher("status", "smol", "--json")
    assert status.code == 1
    assert status.json["deployments"][0]["state"] == "failed"
    assert status.json["findings"][0]["node"] == "n1"
    assert status.seconds < 20

    for node in testbed.nodes:
        assert node.run(f"find . ! -user {node.user}").stdout == ""
    assert testbed.launcher("stop", "smol").code == 0
    assert testbed.containers() == {}


def test_sglang_answers_across_two_nodes(sglang_testbed):
    testbed, key = sglang_testbed, {"KEY": "it's-a-secret-7f3a"}
    testbed.write_recipe("smol", **real.SGLANG, required_nodes=2, api_key_env="KEY")
    served = testbed.launcher("serve", "smol", "--json", env=key, timeout=SLOW, check=True).json
    assert [container["node"] for container in served["containers"]] == ["n0", "n1"]
    question = ("What is the capital of France?", "--temperature=0", "--max-tokens=16")
    assert "Paris" in testbed.launcher("chat", "smol", *question, timeout=120).stdout
    assert testbed.http(f"{served['url']}/models")[0] == 401
    assert not any("a-secret" in line for line in testbed[0].processes())
    assert "a-secret" not in testbed.launcher("logs", "smol").stdout
    assert testbed.launcher("stop", "smol").code == 0
    assert testbed.containers() == {}


def test_ray_forms_a_real_cluster(make_testbed):
    """vLLM refuses Ray on CPU, so the engine on top of the real Ray is the stand-in."""
    nics = ("enp1s0f0np0", "enp1s0f1np1")
    testbed = make_testbed([NodeSpec(images=(images.RAY,), fabric_nic=nic) for nic in nics])
    testbed.write_cluster(ib_ip=False)
    keys = {"distributed_backend": "ray", "required_nodes": 2, "pipeline_parallel_size": 2}
    for name in ("first", "second"):  # two Ray clusters share the nodes
        testbed.write_recipe(name, image=images.RAY, model=models.TINY, **keys)
        url = testbed.launcher("serve", name, "--json", timeout=SLOW, check=True).json["url"]
        state = json.loads(testbed.http(url.replace("/v1", "/standin/state"))[1])
        assert sorted(state["ray_nodes"]) == [node.fabric_ip for node in testbed.nodes]
    for node in testbed.nodes:
        for container in node.containers():
            assert f"GLOO_SOCKET_IFNAME={node.fabric_nic}" in container["Config"]["Env"]
    assert "nothing to change" in testbed.launcher("serve", "first", timeout=120).stderr
    assert testbed.launcher("stop", "--all").code == 0
    assert testbed.containers() == {}
