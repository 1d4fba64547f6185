"""Tests on real engines. They take minutes and gigabytes, so they run only when asked for."""

import pytest

from tests.testbed import real


@pytest.fixture
def vllm_testbed(make_testbed):
    """Two nodes with real vLLM and SmolLM2, for `write_recipe(name, **real.VLLM)`."""
    return make_testbed(real.nodes(real.VLLM))


@pytest.fixture
def sglang_testbed(make_testbed):
    """Two nodes with real SGLang and an untied SmolLM2, for `write_recipe(name, **real.SGLANG)`."""
    return make_testbed(real.nodes(real.SGLANG))


@pytest.fixture
def parse(can_make_nodes):
    return real.parse
