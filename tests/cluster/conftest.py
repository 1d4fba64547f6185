import pytest

from tests.testbed import NodeSpec, Testbed

# No two are alike, so whatever is assumed about one node is wrong on another.
NODES = [
    NodeSpec(user="ops", uid=1000, fabric_nic="enp1s0f0np0"),
    NodeSpec(user="ml", uid=1001, home="/data/users/ml", fabric_nic="enp1s0f1np1"),
    NodeSpec(user="ubuntu", uid=1002, fabric_nic="ens2f0"),
    NodeSpec(user="svc", uid=2000, home="/srv/svc", fabric_nic="bond0"),
]


@pytest.fixture(scope="session")
def shared_testbed(can_make_nodes):
    with Testbed(NODES, name="shared") as testbed:
        yield testbed


@pytest.fixture
def testbed(shared_testbed):
    """Four nodes with two GPUs each, the stand-in image, a tiny model and a cluster.toml."""
    shared_testbed.reset()
    return shared_testbed
