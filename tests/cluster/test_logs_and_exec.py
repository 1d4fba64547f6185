"""What nodes and containers print."""

import json
import signal

from tests.cluster.looking import TWO_NODES, answers, serve, wait_until_no_process


def test_logs_are_merged_by_time_and_safe_to_show(testbed):
    hostile = "bad \\xff byte \\x1b]0;title\\x07\\x1b[2J[bold]end\\x07"
    testbed.write_recipe("chat", **TWO_NODES, env={"STANDIN_PRINT_1": hostile})
    url = serve(testbed, "chat")["url"]

    text = testbed.launcher("logs", "chat", check=True).stdout
    assert "n1 rank 1 | bad \ufffd byte [bold]end\\x07\n" in text
    lines = list(map(json.loads, testbed.launcher("logs", "chat", "--json").stdout.splitlines()))
    assert {line["node"] for line in lines} == {"n0", "n1"}
    assert [line["time"] for line in lines] == sorted(line["time"] for line in lines)
    tail = testbed.launcher("logs", "chat", "--tail", "2", "--node", "n1").stdout
    assert tail.splitlines() == [line for line in text.splitlines() if line[:2] == "n1"][-2:]
    since = testbed.launcher("logs", "chat", "--since", lines[-1]["time"]).stdout
    assert since.splitlines() == text.splitlines()[-1:]

    for ending, exit_code in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        follower = testbed.start_launcher("logs", "chat", "--follow", "--tail", "1", "--node", "n0")
        follower.stdout.readline()
        assert answers(testbed, url)
        assert "POST /v1/completions" in follower.stdout.readline()
        follower.send_signal(ending)
        assert (follower.wait(), follower.stderr.read()) == (exit_code, "")
        wait_until_no_process(testbed, "docker logs")

    # It ends with its reader, even though the engine has nothing more to say.
    piped = testbed.operator.run("launcher logs chat --follow | head -n 1", timeout=30)
    assert (piped.stdout, piped.stderr) == (text.splitlines(keepends=True)[0], "")
    wait_until_no_process(testbed, "docker logs")


def test_exec_folds_equal_output_and_exits_with_the_worst_code(testbed):
    testbed.write_cluster(extra="[exec_aliases]\ngpus = 'nvidia-smi -L | wc -l'")
    testbed[2].set_gpus(1)
    assert testbed.launcher("exec", "--alias", "gpus").stdout == "n[0-1,3]: 2\nn2: 1\n"

    chosen = testbed.launcher("exec", "--node", "n1", "--node", "n3", "echo", "~", "--verbose")
    assert chosen.stdout == "n1: /data/users/ml --verbose\nn3: /srv/svc --verbose\n"
    result = testbed.launcher(
        "exec", "--json", "--", "echo", "oops", ">&2;", "exit $(($(id -u)%9))"
    )
    assert result.code == 3
    assert [each["exit_code"] for each in result.json["results"]] == [1, 2, 3, 2]
    assert result.json["results"][0]["stderr"] == "oops\n"

    assert testbed.launcher("exec", "--timeout", "1", "--", "sleep 601").code == 124
    wait_until_no_process(testbed, "sleep 601")
