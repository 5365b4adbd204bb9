"""`warpfuse batch`."""

import fcntl
import json
import os
import shutil
import signal
import sys

import peft
import pytest
from openai.types.chat import ChatCompletion
from safetensors.torch import load_file, save_file

from scripted_agent import ANSWER, THOUGHT
from terminal import on_a_terminal
from tiny_models import load_reference
from warpfuse import DeviceError, InferenceEngine
from warpfuse.cli import main

HI = [{"role": "user", "content": "Hi"}]


def request(name, url="/v1/chat/completions", **body):
    body = body or {"model": "gpt-4o", "messages": HI}
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body}).encode()


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def batch(agent_folder, tmp_path, out):
    def batch(*lines, to=out, model=agent_folder, flags=()):
        (source := tmp_path / "in.jsonl").write_bytes(b"\n".join(lines))
        return main(["batch", str(model), str(source), str(to), "--device", "cpu", *flags])

    return batch


def test_each_line_gets_its_reply_or_its_error_in_order(batch, out, capsys):
    bad = {
        "not valid JSON": b'{"custom_id": "cut',
        "UTF-8": b'{"custom_id": "\xe9"}',
        "the line must be a JSON object": b"[]",
        "custom_id is required": b"{}",
        "body is required": b'{"custom_id": "e", "url": "/v1/completions"}',
        "url must be one of": request("f", "/v1/embeddings"),
        "that of line 1": request("a"),
        "temperature must be": request("g", messages=HI, temperature=-1),
        "maximum context length": request("h", "/v1/completions", prompt="~" * 1000),
    }
    good = [
        request("b", "/v1/responses", input="Hi", stream=True),
        request("c", "/v1/messages", messages=HI),
        request("d", "/v1/completions", prompt="~", max_tokens=1),
    ]
    assert batch(b"\xef\xbb\xbf" + request("a") + b"\r", b" ", *bad.values(), *good) == 0

    chat, *failed, response, message, completion = records(out)
    assert (chat["custom_id"], chat["error"], chat["response"]["status_code"]) == ("a", None, 200)
    said = ChatCompletion.model_validate(chat["response"]["body"]).choices[0].message
    assert (said.reasoning, said.content) == (THOUGHT, ANSWER)
    assert response["response"]["body"]["output"][-1]["content"][0]["text"] == ANSWER
    assert message["response"]["body"]["content"][-1]["text"] == ANSWER
    assert completion["response"]["body"]["choices"][0]["text"] == "<think>"
    for number, (phrase, record) in enumerate(zip(bad, failed, strict=True), 3):
        assert record["error"]["message"].startswith(f"line {number}: ")
        assert phrase in record["error"]["message"]
    assert [record["custom_id"] for record in failed] == [None] * 4 + list("efagh")
    assert failed[-1]["response"]["status_code"] == 400
    assert "13 results, and 9 of them are errors" in capsys.readouterr().err


@pytest.mark.parametrize(("cut", "kept"), [(0, 2), (1, 2), (2, 1), (-3, 1)])
def test_a_run_keeps_whole_replies_and_repeats_the_rest(batch, out, cut, kept):
    batch(request("a"), request("b"))
    first, second = out.read_bytes().splitlines(keepends=True)
    before = records(out)
    out.write_bytes(first + second[: -cut or None])
    out.chmod(0o640)
    assert batch(request("new"), request("a"), request("b")) == 0
    after = records(out)
    assert [record["custom_id"] for record in after] == ["new", "a", "b"]
    assert sum(record in after for record in before) == kept  # each reply has a new random id
    assert out.stat().st_mode & 0o777 == 0o640
    assert sorted(path.name for path in out.parent.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_a_corrected_line_replaces_its_error(batch, out):
    batch(request("a"), request("b", messages=[]), b"{")
    [first, *_] = records(out)
    assert batch(request("a"), request("b")) == 0
    assert [record["error"] for record in records(out)] == [None, None]
    assert records(out)[0] == first


def test_a_file_with_anything_else_is_never_changed(batch, out, agent_folder, tmp_path, capsys):
    batch(request("a"))
    (other := tmp_path / "other").symlink_to(agent_folder)
    (template := tmp_path / "other.jinja").write_text("~")
    for content, lines, options in (
        (ours := out.read_bytes(), [request("a", messages=HI * 3)], {}),
        (ours, [request("b")], {}),
        (ours, [request("a")], {"model": other}),
        (ours, [request("a")], {"flags": ["--precision", "int4"]}),
        (ours, [request("a")], {"flags": ["--group-size", "32"]}),
        (ours, [request("a")], {"flags": ["--dtype", "bf16"]}),
        (ours, [request("a")], {"flags": ["--prefill", "int8"]}),
        (ours, [request("a")], {"flags": ["--kv-cache-dtype", "fp8"]}),
        (ours, [request("a")], {"flags": ["--chat-template", str(template)]}),
        (b"my notes", [request("a")], {}),
        (request("a"), [request("a")], {}),
    ):
        out.write_bytes(content)
        assert batch(*lines, **options) == 1
        assert "would be lost" in capsys.readouterr().err
        assert out.read_bytes() == content


@pytest.mark.parametrize("change", ["weights", "settings", "adapter"])
def test_a_model_counts_by_its_files(batch, out, quick_chat_folder, tmp_path, capsys, change):
    model, adapter = tmp_path / "model", tmp_path / "adapter"
    shutil.copytree(quick_chat_folder, model)
    peft.get_peft_model(load_reference(model), peft.LoraConfig()).save_pretrained(adapter)

    line = request("a", messages=HI, max_tokens=1)

    def run():
        return batch(line, model=model, flags=["--adapter", str(adapter)]), records(out)

    def train(file):
        tensors = load_file(file)
        next(tensor for tensor in tensors.values() if tensor.ndim == 2).add_(1)
        save_file(tensors, file, {"format": "pt"})

    status, before = run()
    assert (status, before[0]["error"]) == (0, None)
    shutil.copytree(quick_chat_folder, model, copy_function=shutil.copyfile, dirs_exist_ok=True)
    (model / "scores.json").write_text("{}")
    assert run() == (0, before)
    assert batch(line, model=model) == 1, "without the adapter"
    capsys.readouterr()

    if change == "settings":
        (model / "generation_config.json").write_text('{"eos_token_id": 5}')
    else:
        train(next((model if change == "weights" else adapter).glob("*.safetensors")))
    assert run() == (1, before)
    assert "would be lost" in capsys.readouterr().err


def test_a_missing_model_is_not_taken_for_another(batch, out, agent_folder, tmp_path, capsys):
    model = shutil.copytree(agent_folder, tmp_path / "model")
    assert batch(request("a"), model=model) == 0
    shutil.rmtree(model)
    assert batch(request("a"), model=model) == 1
    assert f"cannot read the model {model}" in capsys.readouterr().err


def test_a_template_counts_by_its_text_and_not_by_its_path(batch, out, tmp_path, capsys):
    line = request("a", messages=HI, max_tokens=1)
    (template := tmp_path / "template.jinja").write_text("{{ messages[0].content }}~")
    reading, writing = os.pipe()  # which can be read only once
    os.write(writing, template.read_bytes())
    os.close(writing)
    with os.fdopen(reading):
        assert batch(line, flags=["--chat-template", f"/dev/fd/{reading}"]) == 0
    [before] = records(out)
    assert before["error"] is None

    flags = ["--chat-template", str(template)]
    assert (batch(line, flags=flags), records(out)) == (0, [before])
    template.write_text("~")
    assert (batch(line, flags=flags), records(out)) == (1, [before])
    assert "would be lost" in capsys.readouterr().err


def test_mistakes_are_reported_before_the_model_loads(batch, out, tmp_path, capsys):
    for lines, to, phrase in (
        ([], out, "is empty"),
        ([request("a").decode().encode("utf-16")], out, "UTF-8"),
        ([b"[", request("a") + b",", b"]"], out, "has no request"),
        ([request("a")], tmp_path, "must be a file"),
        ([request("a")], os.devnull, "must be a file"),
        ([request("a")], tmp_path / "absent/out", "cannot write"),
    ):
        assert batch(*lines, to=to, model=tmp_path / "absent") != 0
        assert phrase in capsys.readouterr().err
    with out.open("x") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert batch(request("a")) == 1
    assert "another batch" in capsys.readouterr().err


def test_without_pydantic_the_extra_is_named(batch, capsys, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("warpfuse.server.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "pydantic", None)
    assert batch(request("a")) == 1
    assert 'batch needs pydantic; install it with `pip install "warpfuse[serve]"`' in (
        capsys.readouterr().err
    )


def test_a_device_that_fails_ends_the_run_and_blames_no_line(batch, out, monkeypatch):
    def fail(*_):
        raise DeviceError("the device failed")

    monkeypatch.setattr(InferenceEngine, "_astreams", fail)
    assert (batch(request("a"), request("b")), records(out)) == (1, [])


def test_an_interrupted_run_has_a_bar_and_keeps_what_it_finished(
    quick_chat_folder, tmp_path, out, monkeypatch
):
    monkeypatch.setenv("TQDM_MININTERVAL", "0")  # or results that come quickly are not drawn
    lines = [
        request(str(size), "/v1/completions", prompt="a", max_tokens=size, ignore_eos=True)
        for size in (30_000, *range(1, 200, 20))
    ]
    (source := tmp_path / "in.jsonl").write_bytes(b"\n".join(lines))
    arguments = ["batch", *map(str, (quick_chat_folder, source, out)), "--device", "cpu"]
    with on_a_terminal([sys.executable, "-m", "warpfuse", *arguments]) as (process, screen):
        seen = b""
        while b"/11" not in seen.replace(b" 0/11", b""):
            seen += screen.read1()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 128 + signal.SIGINT
    before = records(out)
    assert before

    source.write_bytes(b"\n".join(lines[1:]))
    assert main(arguments) == 0
    after = records(out)
    assert len(after) == 10
    assert all(record in after for record in before)
