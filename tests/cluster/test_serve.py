"""From a recipe to a token, and what that puts on the nodes."""

import json
import sys

import pytest

from tests.cluster.looking import TWO_NODES, answers, argv_of, env_of, error_of, ids, serve
from tests.testbed import Hca, NodeSpec, images, wait_for

AWKWARD = ["it's", '"a b"', "$HOME `id`", "{{x}}", "one\ntwo\n", "0", "-1", "", "é\\n*", "END"]
# No real engine is ready before its workers' logs have begun to arrive.
SOME_LOADING = {"STANDIN_LOAD_SECONDS": "3"}


def test_two_nodes_serve_over_the_fabric_that_they_discover(testbed):
    testbed.write_cluster(ib_ip=False)
    testbed.write_recipe("chat", **TWO_NODES, args=["--awkward", *AWKWARD], env=SOME_LOADING)
    result = testbed.launcher("serve", "chat", check=True)

    url = f"http://{testbed[0].ip}:8000/v1"
    assert result.stdout == url + "\n"
    assert "n1 (rank 1): loading weights" in result.stderr
    assert "Warning" not in result.stderr
    assert [node.sshd_log().count("Accepted publickey") for node in testbed.nodes] == [1] * 4
    assert answers(testbed, url)
    arrived = json.loads(testbed.http(url.replace("/v1", "/argv"))[1])
    assert arrived[arrived.index("--awkward") + 1 :][: len(AWKWARD)] == AWKWARD

    assert list(testbed.containers()) == ["n0", "n1"]
    for node in testbed.nodes[:2]:
        (container,) = node.containers()
        env = env_of(container)
        assert env["VLLM_HOST_IP"] == node.fabric_ip
        assert env["GLOO_SOCKET_IFNAME"] == env["UCX_NET_DEVICES"] == node.fabric_nic
        assert env["NCCL_SOCKET_IFNAME"] == f"={node.fabric_nic}"
        assert container["HostConfig"]["DeviceRequests"][0]["DeviceIDs"] == ["0", "1"]
        assert f"{node.home}/.cache/huggingface" in [m["Source"] for m in container["Mounts"]]
        assert node.run("ls .cache/huggingface/standin").stdout, "the engine wrote"
        assert node.run(f"find . ! -user {node.user}").stdout == ""

    assert testbed.launcher("chat", "chat", "Hi").stdout == "Hello from the stand-in engine.\n"
    inside = testbed.launcher("exec", "--in", "chat", "--", "echo $HF_HOME")
    assert inside.stdout == "n[0-1]: /launcher/hf\n"
    assert testbed.launcher("exec", "--in", "chat", "--node", "n3", "--", "true").code == 1
    assert testbed.launcher("stop", "chat").code == 0
    assert testbed.containers() == {}
    assert testbed.launcher("stop", "chat").code == 0
    assert error_of(testbed.launcher("status", "chat", "--json"))["code"] == "no-such-deployment"


@pytest.mark.parametrize(
    ("keys", "nodes", "flags"),
    [
        ({"data_parallel_size": 4}, 2, "--data-parallel-size 4"),
        ({"tensor_parallel_size": 2, "required_nodes": 4}, 4, "--pipeline-parallel-size 4"),
        ({"engine": "sglang"}, 1, "--tp-size 1 --pp-size 1 --"),
        ({"engine": "sglang", **TWO_NODES}, 2, "--dist-init-addr 10.20.0.10:25000"),
    ],
)
def test_layouts(testbed, keys, nodes, flags):
    testbed.write_recipe("chat", **keys)
    served = serve(testbed, "chat")
    assert [(c["node"], c["rank"]) for c in served["containers"]] == [
        (f"n{rank}", rank) for rank in range(nodes)
    ]
    assert flags in " ".join(argv_of(testbed[nodes - 1].containers()[0]))
    assert answers(testbed, served["url"])
    assert testbed.launcher("stop", "--all").code == 0
    assert testbed.containers() == {}


def test_deployments_share_a_cluster_whatever_their_names_and_entrypoints(testbed):
    recipes = {
        "a": images.STANDIN,
        "Qwen3.5 (fp8)": images.STANDIN_NO_ENTRYPOINT,
        "-x": images.STANDIN_WRAPPER,
    }
    urls = []
    for name, image in recipes.items():
        testbed.write_recipe(name, image=image)
        urls.append(serve(testbed, "--", name)["url"])
    assert urls == [f"http://10.10.0.{place}/v1" for place in ("10:8000", "10:8001", "11:8000")]
    granted = [c["HostConfig"]["DeviceRequests"][0]["DeviceIDs"] for c in testbed[0].containers()]
    assert sorted(granted) == [["0"], ["1"]]
    state = json.loads(testbed.http(urls[2].replace("/v1", "/standin/state"))[1])
    assert state["env"]["STANDIN_WRAPPED"] == "1"

    testbed.write_recipe("big", tensor_parallel_size=8)
    refusal = error_of(testbed.launcher("serve", "big", "--json"))
    assert refusal["code"] == "no-room"
    assert "n0: 0 of 2 GPUs free" in refusal["evidence"][0]

    # Labels alone are enough, and a stranger's container is never touched.
    testbed.operator.run("rm -r recipes", check=True)
    sleeper = ("run", "-d", "--name=launcher-a", "--entrypoint=sleep", images.STANDIN, "600")
    stranger = testbed[0].docker(*sleeper).stdout.strip()
    listed = testbed.launcher("status", "--json", check=True).json["deployments"]
    assert {d["name"]: d["url"] for d in listed} == dict(zip(recipes, urls, strict=True))
    testbed.launcher("stop", "a", check=True)
    assert answers(testbed, urls[1])
    testbed.launcher("stop", "--all", check=True)
    assert ids(testbed, running=False) == {stranger}


def start_stranger(node, port):
    engine = ("--network=host", "--gpus=all", "-e", "HF_HUB_CACHE=/hub")
    cache = f"--volume={node.home}/.cache/huggingface/hub:/hub"
    return node.docker(
        "run", "-d", *engine, cache, images.STANDIN, "test/tiny", "--port", str(port)
    )


def test_a_stranger_on_the_port_never_counts_as_ready(testbed):
    stranger = start_stranger(testbed[0], 8000).stdout.strip()
    wait_for(lambda: answers(testbed, f"http://{testbed[0].ip}:8000/v1"))
    testbed.write_recipe("chat", env={"STANDIN_LOAD_SECONDS": "60"})

    refusal = error_of(testbed.launcher("serve", "chat", "--json", "--set", "port=8000"))
    assert (refusal["code"], refusal["node"]) == ("port-in-use", "n0")
    assert ids(testbed, running=False) == {stranger}

    forced = testbed.launcher("serve", "chat", "--json", "--set", "port=8000", "--force")
    assert error_of(forced)["code"] == "port-taken"
    assert ids(testbed) == {stranger}

    assert serve(testbed, "chat", "--set", "env.STANDIN_LOAD_SECONDS=0")["url"].endswith(":8001/v1")


@pytest.mark.parametrize("options", [(), ("--no-probe",)])
def test_a_dry_run_changes_nothing_and_works_when_pasted(testbed, options):
    key = {"KEY": "it's-a-$ecret"}
    first, second = testbed.nodes[0], testbed.nodes[2]  # their homes are under /home
    rows = ", ".join(
        f'{{ name = "{n.name}", ssh_ip = "{n.name}", ib_ip = "{n.fabric_ip}", gpus = 2, '
        f'nccl.socket_ifname = "={n.fabric_nic}" }}'
        for n in (first, second)
    )
    testbed.write("cluster.toml", f'[[clusters]]\nname = "c"\nnodes = [{rows}]\n[nccl.c]')
    hook = "echo $LAUNCHER_NODE_RANK >hooked"
    testbed.write_recipe(
        "chat", **TWO_NODES, args=["--awkward", *AWKWARD], api_key_env="KEY", before_serve=[hook]
    )
    script = testbed.launcher("serve", "chat", "--dry-run", *options, env=key, check=True).stdout
    assert "$ecret" not in script
    assert testbed.containers() == {}
    assert not (second.home_dir / "hooked").exists()
    assert ("Accepted" in first.sshd_log()) != bool(options)

    testbed.operator.run(["sh", "-e"], input=script, env=key, check=True)
    url, bearer = f"http://{first.ip}:8000/v1", {"Authorization": f"Bearer {key['KEY']}"}
    wait_for(lambda: answers(testbed, url, headers=bearer))
    assert not answers(testbed, url)
    assert (second.home_dir / "hooked").read_text() == "1\n"
    (worker,) = second.containers()
    assert worker["Config"]["User"] == f"{second.uid}:{second.uid}"
    assert "\0".join(AWKWARD) in "\0".join(argv_of(worker))
    assert testbed.launcher("status", "chat").code == 0


def test_hooks_run_in_order_and_only_when_something_starts(testbed):
    note = 'echo "{} $LAUNCHER_NODE_IP" >>hooks'.format
    testbed.write_cluster(extra=f"[before_serve.test]\ncommands = ['{note('cluster')}']")
    hooks = [
        {"command": note("head"), "on": "head"},
        {"command": note("workers"), "on": "workers"},
        {"command": "cd ..; " + note("local"), "on": "local"},
        {"command": "sleep 60", "timeout": 0.2, "on_failure": "continue"},
        "mkdir -p made-by-a-hook",
    ]
    testbed.write_recipe("chat", **TWO_NODES, before_serve=hooks, mounts=["~/made-by-a-hook:/m"])
    assert "timed out" in testbed.launcher("serve", "chat", check=True).stderr
    serve(testbed, "chat")
    assert testbed[0].run("cat hooks").stdout == "cluster 10.20.0.10\nhead 10.20.0.10\n"
    assert testbed[1].run("cat hooks").stdout == "cluster 10.20.0.11\nworkers 10.20.0.11\n"
    assert (testbed.work / "recipes/hooks").read_text() == "local 10.20.0.10\n"

    # On a replacement they run once the old one has stopped, and a failure brings it back.
    before = ids(testbed)
    failing = 'before_serve=["echo running: $(docker ps -q); test $LAUNCHER_NODE_RANK = 0"]'
    result = testbed.launcher("serve", "chat", "--json", "--set", failing, "--", "--changed")
    finding = error_of(result)
    assert (finding["code"], finding["node"]) == ("hook-failed", "n1")
    assert finding["evidence"] == ["running:"]
    assert ids(testbed) == before


def test_auto_takes_the_first_cluster_with_a_table_and_room(testbed):
    clusters = {"untuned": [0], "small": [1], "large": [2, 3]}
    text = "".join(
        f'[[clusters]]\nname = "{name}"\nnodes = ['
        + ", ".join(f'{{ name = "n{i}", ssh_ip = "n{i}" }}' for i in members)
        + "]\n"
        for name, members in clusters.items()
    )
    testbed.write("cluster.toml", text + "[nccl.small]\n[nccl.large]\n")
    testbed.write_recipe("chat", **TWO_NODES)
    said = testbed.launcher("serve", "chat", check=True).stderr
    assert "untuned: it has no [nccl.untuned] table" in said
    assert "small has only 2 on" in said
    assert list(testbed.containers()) == ["n2", "n3"]

    one_gpu = ("chat", "--set", "tensor_parallel_size=1")
    assert serve(testbed, *one_gpu)["cluster"] == "large"
    assert serve(testbed, *one_gpu, "--cluster", "untuned")["cluster"] == "untuned"
    assert error_of(testbed.launcher("stop", "chat", "--json"), 2)["code"] == "ambiguous-deployment"
    assert error_of(testbed.launcher("stop", "--all", "--json"), 2)["code"] == "cluster-needed"
    assert len(ids(testbed)) == 2


def test_rdma_devices_reach_the_container_and_a_fallback_to_tcp_is_told(testbed):
    for node in testbed.nodes[:2]:
        node.set_hcas([Hca("mlx5_1"), Hca("mlx5_10", active=False, netdev="")])
    nccl_says = "NCCL INFO NET/IB : No device found.\\nNCCL INFO Using network Socket"
    testbed.write_recipe("chat", **TWO_NODES, env={"STANDIN_PRINT_1": nccl_says, **SOME_LOADING})
    findings = {finding["code"]: finding for finding in serve(testbed, "chat")["findings"]}
    assert findings["nccl-over-tcp"]["node"] == "n1"
    assert "libibverbs" in findings["nccl-over-tcp"]["fix"]
    (container,) = testbed[1].containers()
    assert env_of(container)["NCCL_IB_HCA"] == "=mlx5_1:1"
    assert env_of(container)["NCCL_DEBUG"] == "INFO"
    assert "NCCL_IB_GID_INDEX" not in env_of(container)
    assert container["HostConfig"]["Devices"][0]["PathOnHost"] == "/dev/infiniband"


def test_a_private_embedding_model_is_ready_by_its_own_endpoint(testbed):
    testbed.write_recipe("embed", host="127.0.0.1", args=["--runner", "pooling"])
    result = testbed.launcher("serve", "embed", check=True)
    assert "ssh -N -L 8000:127.0.0.1:8000 n0" in result.stderr
    assert "api-without-key" not in result.stderr
    assert '"POST /v1/embeddings HTTP/1.1" 200' in testbed[0].logs(testbed[0].containers()[0])


def test_an_image_without_ray_is_refused(testbed):
    testbed.write_recipe("chat", **TWO_NODES, distributed_backend="ray")
    finding = error_of(testbed.launcher("serve", "chat", "--json"))
    assert "lacks Ray" in finding["message"]
    assert testbed.containers() == {}


def test_without_a_cluster_file_this_machine_serves_on_loopback(make_testbed):
    testbed = make_testbed([NodeSpec(local=True)])
    (node,) = testbed.nodes
    (testbed.work / "cluster.toml").unlink()
    testbed.operator.run(["cp", "-a", node.home_dir / ".cache", testbed.operator.home], check=True)
    testbed.write_recipe("chat")
    served = serve(testbed, "chat", on=node)
    assert (served["cluster"], served["url"]) == ("local", "http://127.0.0.1:8000/v1")
    assert "stand-in" in testbed.launcher("chat", "chat", input="Hi", on=node).stdout
    assert "Accepted" not in node.sshd_log()


def test_a_terminal_gets_a_live_view(testbed):
    testbed.write_recipe("[red]chat", **TWO_NODES, env={"STANDIN_LOAD_SECONDS": "1"})
    in_a_terminal = "import pty; pty.spawn(['launcher', 'serve', '[red]chat'])"
    environment = {"TERM": "xterm", "COLUMNS": "80", "LINES": "24"}
    screen = testbed.operator.run([sys.executable, "-c", in_a_terminal], env=environment).stdout
    assert "\x1b[2K" in screen  # lines are redrawn
    assert "loading weights" in screen
    assert "[red]chat is ready" in screen
