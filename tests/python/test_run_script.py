"""When scripts/run.sh builds, and whether with CUDA. Stand-ins do the build and play nvidia-smi."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"
GPU_FILES = [Path("/dev/nvidiactl"), Path("/usr/lib/wsl/lib/libcuda.so.1")]
CPU_ONLY = "build WARPFUSE_TESTS=OFF WARPFUSE_CUDA=OFF"
AS_PIP_WOULD = "build WARPFUSE_TESTS=OFF"

pytestmark = pytest.mark.skipif(
    any(file.exists() for file in GPU_FILES), reason="needs a machine without a GPU"
)


def write_script(path, text):
    path.write_text(f"#!/usr/bin/env bash\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def run(tmp_path):
    """Runs `run.sh`, and gives a line for any build and one for the command."""
    shutil.copy(SCRIPTS / "run.sh", tmp_path)
    write_script(
        tmp_path / "common.sh",
        f"""source "{SCRIPTS}/common.sh"
        venv="{tmp_path}"
        build_and_install() {{ echo build "${{@:2}}"; fingerprint >"$venv/fingerprint"; }}""",
    )
    (tools := tmp_path / "bin").mkdir()
    write_script(tools / "warpfuse", 'echo warpfuse "$@"')
    write_script(tools / "python", "exit 1")  # which can import nothing
    write_script(tools / "pip", f'echo "$@" >"{tmp_path}/installed"')

    def run(gpu, command="info", **variables):
        write_script(tools / "nvidia-smi", "echo GPU 0: NVIDIA H100" if gpu else "exit 9")
        variables["PATH"] = f"{tools}:{os.environ['PATH']}"
        output = subprocess.check_output([tmp_path / "run.sh", command], env=variables, text=True)
        return output.splitlines()

    return run


def test_without_a_gpu_it_builds_once_for_the_cpu(run):
    assert run(gpu=False) == [CPU_ONLY, "warpfuse info"]
    assert run(gpu=False) == ["warpfuse info"]


def test_it_builds_again_once_there_is_a_gpu(run):
    run(gpu=False)
    assert run(gpu=True) == [AS_PIP_WOULD, "warpfuse info"]


@pytest.mark.parametrize("command", ["info", "serve", "batch"])
def test_it_installs_the_extra_for_the_commands_that_need_it(run, tmp_path, command):
    assert run(gpu=False, command=command) == [CPU_ONLY, f"warpfuse {command}"]
    assert (tmp_path / "installed").exists() == (command != "info")


@pytest.mark.parametrize("setting", ["AUTO", "ON"])
def test_an_explicit_setting_wins(run, setting):
    run(gpu=False)
    assert run(gpu=False, WARPFUSE_CUDA=setting) == [AS_PIP_WOULD, "warpfuse info"]
