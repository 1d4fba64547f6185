"""The test cluster and its stand-in engine: other tests prove nothing if these are lenient."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.testbed import Gpu, Hca, NodeSpec, images, wait_for


def start(node, arguments, image=images.STANDIN, **env):
    """`docker run` as the launcher does it; a variable set to None is left out."""
    network = dict.fromkeys(("VLLM_HOST_IP", "SGLANG_HOST_IP"), node.fabric_ip)
    env = {"HF_HOME": "/hf", "GLOO_SOCKET_IFNAME": node.fabric_nic, **network, **env}
    variables = " ".join(f"-e {name}={value}" for name, value in env.items() if value is not None)
    return node.run(
        f"docker run -d --init --network host --ipc host --user {node.uid}:{node.uid} "
        f"-v ~/.cache/huggingface:/hf {variables} {image} {arguments}"
    ).stdout.strip()


def rank(testbed, number, port=8000, nodes=2):
    return (
        f"test/tiny -pp {nodes} --nnodes {nodes} --node-rank {number} --port {port} "
        f"--master-addr {testbed[0].fabric_ip} --master-port {port + 1000}"
    )


def last_words(node, container):
    assert node.docker("wait", container, timeout=30).stdout.strip() != "0"
    return node.docker("logs", container).output


def test_ranks_meet_and_every_token_needs_them_all(testbed):
    head, worker = testbed[0], testbed[1]
    url = f"http://{head.ip}:8000"
    start(head, rank(testbed, 0), VLLM_API_KEY="k")
    second = start(worker, rank(testbed, 1) + " --headless")
    wait_for(lambda: testbed.http(f"{url}/health")[0] == 200)

    def complete(key, timeout=10):
        headers = {"Authorization": f"Bearer {key}"}
        request = {"prompt": "Hi", "max_tokens": 1}
        return testbed.http(f"{url}/v1/completions", request, headers=headers, timeout=timeout)

    assert json.loads(complete("k")[1])["choices"][0]["text"] == "Hello"
    assert complete("wrong")[0] == 401
    assert json.loads(testbed.http(f"{url}/standin/state")[1])["peers"] == {"1": worker.fabric_ip}
    assert testbed.http(f"http://{head.fabric_ip}:8000/health")[0] == 0

    worker.docker("kill", second)
    assert testbed.http(f"{url}/health")[0] == 200
    assert complete("k", timeout=0.3) == (0, "timed out")


def test_wrong_launches_fail_with_the_real_words(testbed):
    n0, n1, n2, _ = testbed.nodes
    start(n0, rank(testbed, 0, 8001))
    not_headless = start(n1, rank(testbed, 1, 8001))
    no_gloo = start(n0, rank(testbed, 0, 8002), GLOO_SOCKET_IFNAME=None)
    start(n1, rank(testbed, 1, 8002) + " --headless", GLOO_SOCKET_IFNAME=None)
    twice = start(n0, rank(testbed, 0, 8003, nodes=3))
    for node in (n1, n2):
        start(node, rank(testbed, 1, 8003, nodes=3) + " --headless")
    foreign_nic = start(n2, rank(testbed, 1) + " --headless", GLOO_SOCKET_IFNAME=n0.fabric_nic)
    no_model = start(n2, "test/absent")

    assert "should not be called on follower node" in last_words(n1, not_headless)
    assert "Gloo connectFullMesh failed" in last_words(n0, no_gloo)
    assert "joined twice" in last_words(n0, twice)
    assert "Unable to find address for:" in last_words(n2, foreign_nic)
    assert "Cannot find an appropriate cached snapshot" in last_words(n2, no_model)


def test_sglang_workers_always_answer_and_ignore_sigterm(testbed):
    for number, node in enumerate(testbed.nodes[:2]):
        command = (
            "python3 -m sglang.launch_server --model-path test/tiny --tp-size 2 --nnodes 2 "
            f"--node-rank {number} --dist-init-addr {testbed[0].fabric_ip}:25000 --host 0.0.0.0"
        )
        container = start(node, command, images.STANDIN_WRAPPER)
    wait_for(lambda: testbed.http(f"http://{node.ip}:30000/health")[0] == 200)
    node.docker("kill", "--signal=TERM", container)
    wait_for(lambda: "SIGTERM received" in node.docker("logs", container).stdout)
    assert len(node.containers(running=True)) == 1


def test_faults_bite_and_a_reset_undoes_them(make_testbed):
    spec = NodeSpec(shell="fish", port=2222, gpus=(Gpu(memory="[N/A]"),), hcas=(Hca(gid_index=5),))
    testbed = make_testbed([spec, NodeSpec(user="root", docker=False)])
    node, other = testbed.nodes

    def ssh(command="true", seconds=30):
        return testbed.operator.run(["ssh", "-o", f"ConnectTimeout={seconds}", "n0", command])

    def ping(size=56, seconds=10):
        command = f"ping -c1 -W{seconds} -M do -s {size} {node.fabric_ip}"
        return other.run(command, check=False).code == 0

    assert ssh("nvidia-smi --query-gpu=index,memory.total --format=csv,noheader").stdout == (
        "0, [N/A]\n"
    )
    assert ssh("cat /sys/class/infiniband/mlx5_0/ports/1/gids/5").stdout.endswith(":0a14:000a\n")
    devices = ("--gpus=all", "--device=/dev/infiniband")
    listing = node.docker("run", *devices, images.STANDIN_NO_ENTRYPOINT, "ls", "/dev/infiniband")
    assert "uverbs0" in listing.stdout

    session = testbed.operator.start(["ssh", "n0", "echo in; cat"], stdin=subprocess.PIPE)
    assert session.stdout.readline() == "in\n"
    node.drop_ssh()
    assert session.wait(10) == 255
    node.cut()
    assert (ssh(seconds=1).code, ping()) == (255, True)
    node.restore()
    assert ssh().code == 0

    other.set_mtu(9000)
    assert not ping(8000, seconds=0.3)
    node.set_mtu(9000)
    assert ping(8000)
    node.firewall("ip protocol icmp drop")
    assert not ping(seconds=0.3)

    node.run("touch kept /tmp/lost")
    node.reboot()
    assert ssh("test -e kept; and not test -e /tmp/lost").code == 0
    assert (len(node.containers()), ping()) == (1, True)

    node.stop_docker()
    assert ssh("docker ps").code == 1
    testbed.reset()
    assert (testbed.containers(), ssh("ls").stdout) == ({}, "")


@pytest.mark.usefixtures("can_make_nodes")
def test_a_killed_owner_leaves_nothing_behind():
    script = (
        "from tests.testbed import Testbed\n"
        "with Testbed(1) as testbed: print(testbed[0].pid, testbed[0].dir.parent); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    root = Path(__file__).parents[2]
    with subprocess.Popen([sys.executable, "-u", "-c", script], cwd=root, **pipes) as owner:
        pid, directory = owner.stdout.readline().strip().split(maxsplit=1)
        traces = [Path("/proc", pid), Path(directory)]
        assert all(trace.exists() for trace in traces)
        owner.send_signal(signal.SIGKILL)
    wait_for(lambda: not any(trace.exists() for trace in traces))
