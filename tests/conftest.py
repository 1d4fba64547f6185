import contextlib
import os

import pytest

from tests.testbed import Testbed, unavailable


@pytest.fixture(scope="session")
def can_make_nodes():
    if reason := unavailable():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


@pytest.fixture
def make_testbed(can_make_nodes):
    """`make_testbed(2)` or `make_testbed([NodeSpec(...), ...])`: a cluster for this test alone."""
    with contextlib.ExitStack() as stack:
        yield lambda nodes: stack.enter_context(Testbed(nodes))
