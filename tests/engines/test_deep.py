from tests.testbed import NodeSpec, images, layers, real
from tests.testbed.cache import check
from tests.testbed.debian import SITE_PACKAGES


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


def test_the_newest_engines_and_a_router_are_parsed_without_a_gpu(make_testbed):
    held = (images.VLLM, images.SGLANG, images.ROUTERS)
    testbed = make_testbed([NodeSpec(images=held, gpus=0)])
    for engine, image, flag, complaint in [
        ("vllm", images.VLLM, "--max-model-len=x", "--max-model-len"),
        ("sglang", images.SGLANG, "--disable-cuda-graph", "was removed in SGLang 1.0"),
    ]:
        source = layers.newest(engine) / SITE_PACKAGES
        check("cp", "--archive", "--link", source, testbed[0].home_dir / engine)
        testbed.write_recipe(
            engine,
            engine=engine,
            image=image,
            args=[flag],
            mounts=[f"~/{engine}:/newest:ro"],
            env={"PYTHONPATH": "/newest", "HF_HUB_OFFLINE": "1"},
            resources=real.CPU_ONLY,
            replicas=2,
            router={"docker_image": str(images.ROUTERS)},
        )
        result = testbed.launcher("doctor", engine, "--deep", "--json", timeout=600)
        (verdict,) = [finding for finding in result.json["findings"] if "flag" in finding["code"]]
        assert verdict["code"] == "bad-flag" and complaint in verdict["evidence"][0], result.stderr
