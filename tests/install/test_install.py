"""The package as users get it. Takes minutes and the network: run it with scripts/test-install."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.testbed import Testbed, images, models

ROOT = Path(__file__).parents[2]
OLDEST = os.environ.get("OLDEST_PYTHON", "3.10")
NEWEST = os.environ.get("NEWEST_PYTHON", "3.15")
TEST_TOOLS = ("hypothesis", "jsonschema", "pytest", "pytest-asyncio")


def run(*argv, cwd=None, **env):
    env = os.environ | {name: str(value) for name, value in env.items()}
    done = subprocess.run(list(map(str, argv)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-8000:]
    return done.stdout


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    run(sys.executable, "-m", "pip", "install", "--target", folder, "pipx", "uv")
    return folder


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit, so that nothing installed can lean on the checkout."""
    folder = tmp_path_factory.mktemp("repository")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in (name for name in listed.split("\0") if (ROOT / name).is_file()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for words in (["init"], ["add", "."], [*author, "commit", "--message=Snapshot"]):
        run("git", *words, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def sources(tools, repository, tmp_path_factory):
    built = tmp_path_factory.mktemp("dist")
    run(tools / "bin/uv", "build", "--out-dir", built, repository)  # the wheel, from the sdist
    return {"wheel": next(built.glob("*.whl")), "git": f"git+file://{repository}"}


@pytest.fixture(scope="module")
def testbed(can_make_nodes):
    with Testbed(1, name="install") as testbed:
        yield testbed


def use(testbed, launcher):
    """A first session, far from the checkout, with every library's warnings turned on."""
    testbed.reset()
    stand_in = ("--set", f"docker_image={images.STANDIN}")
    testbed.write("command.sh", "services: {a: {image: vllm/vllm-openai:v1, command: org/model}}")
    for words, expected in [
        (["--version"], "launcher 0."),
        (["import", "command.sh"], "recipes/model"),
        (["validate"], "llama-3.3-70b-ray"),
        (["schema"], "tensor_parallel_size"),
        (["serve", "qwen3-0.6b", *stand_in, "--set", f"model={models.TINY}"], "/v1"),
        (["serve", "org/absent", "--print-recipe"], "org/absent"),
        (["chat", "qwen3-0.6b", "Hi"], "stand-in"),
        (["stop", "qwen3-0.6b"], "stopped"),
    ]:
        env = {"PYTHONWARNINGS": "default", "HF_HUB_OFFLINE": "1"}
        done = testbed.operator.run([launcher, *words], env=env, timeout=300, check=True)
        assert expected in done.stdout
        assert "Warning" not in done.stderr


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("installer", ["pip", "pipx", "uv"])
def test_installs_and_serves(installer, source, sources, tools, testbed, tmp_path):
    wanted, programs, home = sources[source], tmp_path / "bin", tmp_path / "home"
    if installer == "pip":
        run(sys.executable, "-m", "venv", tmp_path)
        run(programs / "pip", "install", wanted)
    elif installer == "pipx":
        places = {"PIPX_HOME": home, "PIPX_BIN_DIR": programs, "PIPX_MAN_DIR": home}
        run(sys.executable, "-m", "pipx", "install", wanted, PYTHONPATH=tools, **places)
    else:
        places = {"UV_TOOL_DIR": home, "UV_TOOL_BIN_DIR": programs}
        run(tools / "bin/uv", "tool", "install", "--python", sys.executable, wanted, **places)
    use(testbed, programs / "launcher")
    assert list(tmp_path.rglob("launcher/recipes/llama-3.3-70b-ray/Dockerfile"))
    assert list(tmp_path.rglob("launcher-*.dist-info/licenses/LICENSE"))
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize(
    ("python", "resolution"), [(OLDEST, "lowest-direct"), (NEWEST, "highest")], ids=["old", "new"]
)
def test_both_ends_of_the_supported_range(python, resolution, repository, tools, testbed, tmp_path):
    uv = tools / "bin/uv"
    run(uv, "venv", "--python", python, tmp_path)
    install = (uv, "pip", "install", "--compile-bytecode", "--python", tmp_path)
    run(*install, "--resolution", resolution, "--editable", repository)
    run(*install, *TEST_TOOLS)
    print(run(uv, "pip", "freeze", "--python", tmp_path))
    use(testbed, tmp_path / "bin/launcher")
    print(run(tmp_path / "bin/pytest", "--quiet", "--tb=short", "tests/unit", cwd=repository))
