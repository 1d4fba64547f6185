"""A first session: a model that has no recipe, the examples, and the usual slips."""

import json

import tomli

from tests.clients import paste_examples, write_tls
from tests.cluster.looking import argv_of, error_of, read_until
from tests.testbed import images, models
from tests.testbed.hardware import Gpu

IMAGE = ("--set", f"docker_image={images.STANDIN}")


def test_an_id_gets_the_smallest_layout_and_examples_that_work(testbed):
    models.put(testbed.operator.hub_dir, "org/Huge", shard_bytes=3 * 2**20)
    for node in testbed.nodes[:2]:
        node.set_gpus([Gpu(memory=1)] * 2)
        node.add_model("org/Chat-1M", shard_bytes=2**19)
    tls = write_tls(testbed.work / "tls", testbed[0].ip)
    settings = [word for key in tls for word in ("--set", f"tls.{key}=tls/{key}.pem")]
    words = ("serve", "org/Chat-1M", "--node", "n0,n1", *IMAGE, *settings, "--set=api_key_env=KEY")

    served = testbed.launcher(*words, env={"KEY": "open-sesame"}, check=True)
    ((container,),) = testbed.containers().values()
    assert "--tensor-parallel-size 2" in " ".join(argv_of(container))
    assert "chat-1m is ready" in served.stderr
    assert "open-sesame" not in served.stderr
    answer, printed = paste_examples(testbed, served, KEY="open-sesame")
    assert answer["choices"][0]["text"] == printed.strip() == "Hello from the stand-in engine."

    # Its own GPUs count as free, and the printed recipe is the one that runs.
    recipe = testbed.launcher(*words, "--print-recipe", check=True).stdout
    assert tomli.loads(recipe)["tensor_parallel_size"] == 2
    testbed.write("chat-1m.toml", recipe)
    again = testbed.launcher("serve", "chat-1m.toml", env={"KEY": "open-sesame"}, check=True)
    assert "nothing to change" in again.stderr

    too_large = testbed.launcher("serve", "org/Huge", "--node", "n0,n1", "--json")
    assert error_of(too_large)["code"] == "no-layout-fits"
    mistyped = testbed.launcher("serve", "recipes/qwen3-0.6", "--json")
    assert error_of(mistyped, 2)["fix"] == "did you mean qwen3-0.6b?"


def test_the_examples_for_an_embedding_model_work(testbed):
    models.put(testbed.operator.hub_dir, "org/embedder", config={"architectures": ["BertModel"]})
    served = testbed.launcher("serve", "org/embedder", *IMAGE, check=True)
    answer, printed = paste_examples(testbed, served)
    assert len(json.loads(printed)) == min(4, len(answer["data"][0]["embedding"])) > 0
    assert "launcher chat" not in served.stderr


def test_slips_are_answered_with_what_was_meant(testbed):
    testbed.write_cluster(testbed.nodes[:2], extra='[exec_aliases]\ngpu = "nvidia-smi"')
    command = f"docker run {images.STANDIN} vllm serve {models.TINY} -tp 4 --api-key secret-word"
    testbed.launcher("import", input=command, check=True)
    testbed.launcher("serve", "tiny", env={"VLLM_API_KEY": "open-sesame"}, check=True)

    stopped = testbed.launcher("stop", models.TINY, check=True)
    assert "`launcher stop tiny`" in stopped.stderr
    sibling = testbed.launcher("stop", "tiny-canary", check=True).stderr
    assert "only tiny" in sibling and "launcher stop" not in sibling
    assert error_of(testbed.launcher("logs", "tniy", "--json"))["fix"] == "did you mean tiny?"
    assert error_of(testbed.launcher("chat", "Hi", "--json"))["fix"] == "use one of: tiny"
    assert "launcher exec --alias gpu" in testbed.launcher("exec", "gpu").stderr
    elsewhere = testbed.operator.run("cd .. && launcher status")
    assert "no cluster.toml was found" in elsewhere.stderr

    testbed.write_recipe("other")
    crowded = error_of(testbed.launcher("serve", "other", "--json"))
    assert "held by tiny" in crowded["evidence"][0] and "`launcher stop`" in crowded["fix"]
    too_wide = testbed.launcher("serve", "other", "--set=tensor_parallel_size=8", "--json")
    assert "has only 4 on n[0-1]" in error_of(too_wide)["message"]

    keyless = testbed.launcher("serve", "tiny", "--set=api_key_env=", check=True).stderr
    assert "tiny runs with other settings" in keyless and "- the API key" in keyless


def test_a_paused_worker_is_named_and_its_fix_works(testbed):
    testbed.write_recipe("chat", tensor_parallel_size=4)
    url = testbed.launcher("serve", "chat", check=True).stdout.strip()
    testbed[1].docker("pause", testbed[1].containers()[0]["Id"])
    for words in (["status", "chat"], ["chat", "chat", "Hi"]):
        finding = error_of(testbed.launcher(*words, "--json"))
        assert (finding["code"], finding["node"]) == ("engine-wedged", "n1")
    testbed[1].run(finding["fix"].split("`")[1])
    assert testbed.launcher("status", "chat").code == 0

    testbed.http(url.replace("/v1", "/standin/wedge"))
    read_until(testbed.start_launcher("chat", "chat", "Hi"), "still waiting")
