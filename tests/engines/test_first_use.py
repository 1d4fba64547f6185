"""A Hugging Face id on real vLLM, and the examples that `serve` ends with, pasted."""

import ast

import pytest

from tests.clients import paste_examples
from tests.cluster.looking import argv_of
from tests.testbed import NodeSpec, images, models, real


@pytest.fixture
def serve_and_paste(make_testbed):
    """The node has a stand-in GPU, so that the model is sized as it is for users."""

    def serve(model, *engine_args):
        testbed = make_testbed([NodeSpec(images=(images.VLLM,), models=(model,), gpus=1)])
        settings = {"docker_image": images.VLLM, "api_key_env": "KEY"}
        settings |= {f"env.{name}": value for name, value in real.VLLM["env"].items()}
        words = [f"--set={key}={value}" for key, value in settings.items()]
        words += ["--", "--dtype=float32", *engine_args]
        key = {"KEY": "open-sesame"}
        served = testbed.launcher("serve", model, *words, env=key, timeout=900, check=True)
        (container,) = testbed[0].containers()
        assert "--max-model-len auto" in " ".join(argv_of(container))
        return paste_examples(testbed, served, **key)

    return serve


def test_a_chat_model(serve_and_paste):
    answer, printed = serve_and_paste(models.SMOLLM2, "--enforce-eager")
    assert answer["usage"]["completion_tokens"] > 0
    assert printed.endswith("\n")


def test_an_embedding_model(serve_and_paste):
    answer, printed = serve_and_paste(models.EMBEDDER, "--enforce-eager")
    embedding = answer["data"][0]["embedding"]
    assert len(embedding) == 384
    assert ast.literal_eval(printed) == pytest.approx(embedding[:4], abs=1e-4)


def test_a_reranker(serve_and_paste):
    answer, printed = serve_and_paste(models.RERANKER, "--enforce-eager")
    for results in (answer["results"], ast.literal_eval(printed)["results"]):
        assert sorted(result["document"]["text"] for result in results) == ["Bye", "Hi"]
