"""`watch` against real faults."""

import stat
import time
from pathlib import Path

from tests.clients import Traffic, Watcher
from tests.testbed import models

KEY = "sk-watch-0123456789"


def serve(testbed, **keys):
    recipe = testbed.write_recipe("chat", **keys)
    result = testbed.launcher("serve", "chat", "--json", env={"CHAT_KEY": KEY})
    assert result.code == 0, result.stderr
    Path(recipe).unlink()
    return result.json["url"]


def test_a_dead_rank_a_reboot_and_a_cut_cable_and_then_a_stop(make_testbed):
    testbed = make_testbed(2)
    env = {"STANDIN_ECHO_KEY": "1"}
    url = serve(testbed, required_nodes=2, api_key_env="CHAT_KEY", env=env)
    watcher = Watcher(testbed, "chat")
    watcher.next("ready")

    (head,), (worker,) = testbed.containers().values()
    testbed[1].docker("kill", worker["Id"])
    failed = watcher.next("failed")
    assert failed["node"] == "n1"
    logs = [Path(path) for path in failed["logs"]]
    assert [stat.S_IMODE(log.stat().st_mode) for log in logs] == [0o600] * 2
    assert "['[secret]']" in logs[0].read_text()
    watcher.next("recovered")
    assert testbed[0].containers()[0]["State"]["StartedAt"] > head["State"]["StartedAt"]

    testbed[1].power_off()
    assert watcher.next("waiting")["node"] == "n1"
    testbed[1].boot()
    watcher.next("recovered", timeout=120)
    body = {"model": models.TINY, "prompt": "Hello"}
    assert (
        testbed.http(f"{url}/completions", body, headers={"Authorization": f"Bearer {KEY}"})[0]
        == 200
    )

    testbed[1].cut()
    assert watcher.next("waiting")["node"] == "n1"
    testbed[1].restore()
    assert testbed.launcher("stop", "chat").code == 0
    watcher.next("stopped")
    assert watcher.process.wait(30) == 0
    assert len(watcher.all("restarted")) == 2
    assert testbed.containers() == {}


def test_a_wedged_engine_is_restarted_until_the_limit(testbed):
    url = serve(testbed)
    watcher = Watcher(testbed, "chat", "--interval=1", "--timeout=1", "--max-restarts=1")
    watcher.next("ready")
    testbed.http(url.replace("/v1", "/standin/wedge"))
    assert watcher.next("failed")["reason"] == "engine-wedged"
    watcher.next("recovered")

    testbed[0].docker("kill", testbed[0].containers()[0]["Id"])
    assert watcher.next("gave-up")["reason"] == "crash-loop"
    assert watcher.process.wait(30) == 1
    assert testbed.containers(running=True) == {}


def test_a_paused_rank_is_given_time_and_then_restarted(testbed):
    serve(testbed, tensor_parallel_size=4)
    watcher = Watcher(testbed, "chat", "--interval=1", "--timeout=3")
    watcher.next("ready")
    paused_at = time.monotonic()
    testbed[1].docker("pause", testbed[1].containers()[0]["Id"])
    failed = watcher.next("failed")
    assert (failed["reason"], failed["node"]) == ("engine-wedged", "n1")
    assert time.monotonic() - paused_at > 6
    watcher.next("recovered")


def test_a_busy_engine_is_not_wedged(testbed):
    served = {"url": serve(testbed, engine="sglang", env={"STANDIN_TOKEN_SECONDS": "2"})}
    for _ in range(2):
        Traffic(testbed, served | {"model": models.TINY})
    watcher = Watcher(testbed, "chat", "--timeout=1.9")
    watcher.next("ready")  # although no token of its own can have come in time
    assert watcher.all("failed") == []
