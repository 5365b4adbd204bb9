"""`warpfuse quantize` as a command, and what becomes of its output folder when things go wrong."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from calibration import QUICK
from terminal import on_a_terminal
from tiny_models import random_model
from warpfuse import Error, InferenceEngine, quantize

OLD_MODEL = {"config.json": b"{}", "model.safetensors": b"old"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    random_model("gpt2", n_layer=1).save_pretrained(folder)
    return folder


@pytest.fixture
def out(tmp_path):
    """A folder that holds a model already, and has nothing beside it."""
    (folder := tmp_path / "out").mkdir()
    for name, contents in OLD_MODEL.items():
        (folder / name).write_bytes(contents)
    return folder


def assert_untouched(out):
    assert list(out.parent.iterdir()) == [out]
    assert {file.name: file.read_bytes() for file in out.iterdir()} == OLD_MODEL


def command(*arguments):
    quick = ["--calibration-tokens=1024", "--device=cpu", "--threads=1"]
    return [sys.executable, "-m", "warpfuse", "quantize", *quick, *arguments]


def test_the_command_replaces_a_model_only_when_asked(source, out):
    refused = subprocess.run(command(source, out), capture_output=True, text=True)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "--overwrite" in refused.stderr
    assert_untouched(out)

    arguments = command(source, out, "--precision", "int4", "--overwrite")
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{out}\n", "")
    assert list(out.parent.iterdir()) == [out]
    with InferenceEngine(out, device="cpu") as engine:
        assert engine.info.precision == "int4"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_the_old_model(source, out, number):
    endless = command(source, out, "--overwrite", "--calibration-tokens=10000000")
    with on_a_terminal(endless) as (process, screen):
        shown = b""
        while b"token/" not in shown:
            shown += screen.read1()
        process.send_signal(number)
        assert process.wait(timeout=60) == 128 + number
    assert b"sampling text: " in shown
    assert_untouched(out)


def test_a_failed_write_leaves_the_old_model(source, out):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(Error, match=r"cannot write .*out \(.*File too large"):
            quantize(source, out, overwrite=True, **QUICK)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_untouched(out)


def test_a_disk_without_room_is_noticed_first(source, out, monkeypatch):
    usage = shutil.disk_usage(out)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(Error, match=r"needs 0\.2 MB, but its disk has 0\.1 MB free"):
        quantize(source, out, overwrite=True, **QUICK)
    assert_untouched(out)


def test_ctrl_c_between_the_two_moves_restores_the_old_model(source, out, monkeypatch):
    rename = Path.rename

    def interrupted(path, target):
        rename(path, target)
        if path == out:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        quantize(source, out, overwrite=True, **QUICK)
    assert_untouched(out)


def test_a_folder_within_the_source_is_filled_and_keeps_its_mode(source, tmp_path):
    model = shutil.copytree(source, tmp_path / "model")
    (out := model / "int4").mkdir(mode=0o700)
    for overwrite in (False, True):
        quantize(model, out, overwrite=overwrite, **QUICK)
        assert (out / "model.safetensors").is_file()
        assert out.stat().st_mode & 0o777 == 0o700


def test_overwrite_spares_the_inputs(source, out, tmp_path):
    inside = shutil.copytree(source, out / "inside")
    (link := tmp_path / "link").symlink_to(inside)
    linked_files = shutil.copytree(inside, tmp_path / "links", copy_function=os.symlink)
    (text := out / "text").write_text("words")
    shards = dict.fromkeys(load_file(inside / "model.safetensors"), "inside/model.safetensors")
    (out / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (out / "model.safetensors").rename(out / "old.safetensors")
    shutil.copy(source / "config.json", out)
    for model, target, options in [
        (out, inside, {}),
        (inside, inside, {}),
        (inside, link, {}),
        (link, out, {}),
        (linked_files, inside, {}),
        (source, out, {"calibration": text}),
    ]:
        with pytest.raises(Error, match="would destroy"):
            quantize(model, target, overwrite=True, **options)


def test_overwrite_spares_what_is_not_a_model(source, out, monkeypatch):
    for target, message in [
        (out.parent, "holds files that are not a model"),
        (out / "config.json", "is not a folder"),
        (out / "config.json/below", "cannot write .*Not a directory"),
    ]:
        with pytest.raises(Error, match=message):
            quantize(source, target, overwrite=True)
    monkeypatch.chdir(out)
    with pytest.raises(Error, match="holds the current folder"):
        quantize(source, ".", overwrite=True)
    assert_untouched(out)
