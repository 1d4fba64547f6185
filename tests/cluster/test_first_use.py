"""Serving a model that has no recipe, and pasting the examples that `serve` ends with."""

import json

import tomli

from tests.clients import paste_examples, write_tls
from tests.cluster.looking import argv_of, error_of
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
