"""The installed command, where it needs no node."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from launcher.cli.text import wrapped

LAUNCHER = Path(sys.executable).with_name("launcher")
# An alias that cannot resolve: a command that tried to connect would exit 1, not 2.
CLUSTERS = "".join(
    f'[[clusters]]\nname = "{name}"\nnodes = [{{ name = "n0", ssh_ip = "n0.invalid" }}]\n'
    for name in ("prod", "lab")
)


@pytest.fixture
def launcher(tmp_path):
    (tmp_path / "cluster.toml").write_text(CLUSTERS)

    def run(*words, recipe='name = "x"\nmodel = "org/model"\n'):
        (tmp_path / "recipes/chat").mkdir(parents=True, exist_ok=True)
        (tmp_path / "recipes/chat/recipe.toml").write_text(recipe)
        env = {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin", "PYTHONWARNINGS": "default"}
        return subprocess.run(
            [LAUNCHER, *words], cwd=tmp_path, env=env, capture_output=True, text=True
        )

    return run


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("serve chat", "prod, lab"),
        ("serve chat --cluster nope", "prod, lab"),
        ("serve chat --cluster lab --node n7", "no node n7"),
        ("serve chat --cluster lab --set required_nodes=2", "needs 2 nodes"),
        ("serve chat --cluster lab -- --node-rank 1", "--node-rank is the launcher's"),
        ("serve chat --no-probe", "--dry-run"),
        ("exec --cluster lab --alias nope", "no alias nope"),
        ("exec -- true", "--cluster"),
        ("logs chat --since yesterday", "10m"),
        ("stop", "--all"),
        ("status --config absent.toml", "absent.toml"),
        ("serve chat --set max-model-len=8", "it is flags.max-model-len"),
        ("serve Qwen3-32B", "ORG/NAME"),
    ],
)
def test_bad_usage_exits_2_before_any_node_is_touched(launcher, words, said):
    result = launcher(*words.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert said in result.stderr and "  fix: " in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["start", "chat"], "Did you mean 'serve'?"),
        (["serve", "chat", "--max-model-len", "8"], "go after --"),
        (["import", "vllm", "serve", "a/b"], "alone, and paste it"),
        (["import", "vllm", "serve", "a/b", "--port", "1"], "alone, and paste it"),
        (["import", "vllm serve a/b --port 1"], "alone, and paste it"),
    ],
)
def test_a_newcomers_slip_is_answered_with_the_way_on(launcher, words, said):
    result = launcher(*words)
    assert result.returncode == 2
    assert said in result.stderr


def test_a_missing_value_is_no_engine_flag(launcher):
    assert "go after --" not in launcher("serve", "chat", "--timeout").stderr


def test_help_is_in_the_manuals_notation(launcher):
    shown = launcher("serve", "--help").stdout
    assert shown.startswith("Usage: launcher serve [OPTIONS] RECIPE [-- ENGINE_ARGS]\n")
    assert "[default: 900]" in shown
    assert not {"<", ">", "{"} & set(shown)


@pytest.mark.parametrize("width", range(40, 81, 8))
def test_prose_wraps_with_an_indent_and_keeps_a_command_whole(width):
    fix = " stop whatever else has that port, or add `--set port=N`; 0 takes the next free one"
    lines = "".join(text for text, _ in wrapped([("  fix:", ""), (fix, "")], width)).split("\n")
    assert " ".join(lines).split() == ["fix:", *fix.split()]
    assert max(map(len, lines)) <= width
    assert all(line.startswith("    ") for line in lines[1:])
    assert any("`--set port=N`;" in line for line in lines)


def test_every_mistake_comes_with_its_line_and_spelling(launcher):
    recipe = 'name = "x"\nmodel = "a/b"\ntensor_paralel_size = 2\n[enviroment]\nA = "1"\n'
    result = launcher("validate", "chat", recipe=recipe)
    assert result.returncode == 2
    for expected in ("recipe.toml:3", "tensor_parallel_size", "recipe.toml:4", "env"):
        assert expected in result.stderr
    assert "Traceback" in launcher("serve", "chat", "--verbose", recipe=recipe).stderr
    finding = json.loads(launcher("serve", "chat", "--json", recipe=recipe).stdout)["findings"][0]
    assert finding.keys() >= {"severity", "code", "node", "message", "fix"}


def test_a_plan_as_json(launcher):
    words = ["serve", "chat", "--cluster=lab", "--dry-run", "--no-probe", "--json"]
    result = launcher("--config", "cluster.toml", *words, "--", "--verbose")
    plan = json.loads(result.stdout)
    (group,) = plan["groups"]
    assert (plan["name"], plan["cluster"]) == ("chat", "lab")
    assert (group["role"], group["replica"]) == ("engine", 0)
    assert group["containers"][0].keys() >= {"node", "rank", "image", "argv", "env"}
    assert group["containers"][0]["argv"][:4] == ["vllm", "serve", "org/model", "--verbose"]
    assert "8 GPUs on n0" in result.stderr and "Warning" not in result.stderr


def test_recipes_are_listed_with_their_variants(launcher):
    recipe = 'name = "x"\nmodel = "a/b"\n[override_big]\ntensor_parallel_size = 2\n'
    listed = launcher("recipes", recipe=recipe).stdout.splitlines()
    assert [line.split() for line in listed[1:3]] == [
        ["chat", "vllm", "1", "a/b"],
        [":override_big"],
    ]
    assert max(map(len, listed)) <= 80
    staged = 'name = "x"\nmodel = "a/b"\ntensor_parallel_size = 2\nrequired_nodes = 4\n'
    assert (
        json.loads(launcher("recipes", "--json", recipe=staged).stdout)["recipes"][0]["gpus"] == 8
    )
    broken = recipe + 'args = ["-tp", "4"]\n'
    assert launcher("validate", "chat", recipe=broken).returncode == 2
    assert launcher("validate", "chat:base", recipe=broken).returncode == 0


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", LAUNCHER, "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"asyncssh", "pydantic", "asyncio", "structlog", "plotly", "yaml"}
