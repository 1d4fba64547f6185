from tests.testbed import real


def test_the_real_image_checks_the_flags_and_runs_an_all_reduce(vllm_testbed):
    testbed = vllm_testbed
    testbed.write_recipe("chat", **real.VLLM, required_nodes=2)
    good = testbed.launcher("doctor", "chat", "--deep", "--json", timeout=600)
    assert good.code == 0, good.stderr
    (cluster,) = good.json["clusters"]
    assert {"flags", "all-reduce", "model", "reachability"} <= set(cluster["well"]), good.stderr
    (reduced,) = cluster["all_reduce"]
    assert reduced["gigabits"] > 0
    assert (reduced["nodes"], reduced["backend"]) == (["n0", "n1"], "gloo")

    # The interface exists and leads nowhere, which only a real all-reduce can show.
    wrong = ("--set", "flags.max-modle-len=8", "--set", "workers.env.GLOO_SOCKET_IFNAME=lo")
    wrong += ("--set", "head.env.GLOO_SOCKET_IFNAME=lo")
    bad = testbed.launcher("doctor", "chat", "--deep", "--json", *wrong, timeout=600)
    errors = {f["code"]: f for f in bad.json["findings"] if f["severity"] == "error"}
    assert bad.code == 1 and errors.keys() == {"bad-flag", "all-reduce-failed"}, bad.stderr
    assert "unrecognized arguments: --max-modle-len" in errors["bad-flag"]["evidence"][0]
    assert testbed.containers() == {}
    print(good.stdout, good.seconds, bad.stderr, bad.seconds)
