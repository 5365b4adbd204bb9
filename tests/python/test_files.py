"""Files as people have them, through Python and both commands: the same result, or one sentence."""

import json
import os
import pty
import re
import select
import shutil
import subprocess
import sys
import tty
from pathlib import Path

import pytest

import published_layouts as layouts
from calibration import QUICK, TEXT, add_tokenizer
from permissions import read_only
from processes import run_python
from tiny_models import edit_json, random_model
from warpfuse import Error, InferenceEngine, ModelError, quantize
from warpfuse.cli import main

WARPFUSE = [sys.executable, "-m", "warpfuse"]
ASCII_LOCALE = {"LC_ALL": "C"}
INDEX = "model.safetensors.index.json"
SHARD = "model-00001-of-00002.safetensors"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
TURNS = "{% for message in messages %}\n« {{ message.content }} »\n{% endfor %}"
SMALL_FILES = {
    "generation_config.json": '{\n"repetition_penalty": 1.5,\n"eos_token_id": 0\n}\n',
    "tokenizer_config.json": '{\n"eos_token": "ü"\n}\n',
    "special_tokens_map.json": '{\n"bos_token": "ñ"\n}\n',
    "chat_template.jinja": "{{ bos_token }}\n" + TURNS + "{{ eos_token }}\n",
    TOOL_TEMPLATE: "{{ tools | tojson }}\n" + TURNS,
}
TEXT_FILES = ["config.json", INDEX, "tokenizer.json", *SMALL_FILES]
MESSAGES = [{"role": "user", "content": "Ça va?"}]
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"
SAVED_AS = ["utf-8", "utf-8-sig"]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """Has every kind of file that an unquantised model can have."""
    folder = tmp_path_factory.mktemp("clean")
    model = random_model("llama", "bf16", num_hidden_layers=1, max_position_embeddings=256)
    model.save_pretrained(folder, max_shard_size="250KB")
    (folder / TOOL_TEMPLATE).parent.mkdir()
    for name, text in SMALL_FILES.items():
        (folder / name).write_bytes(text.encode())
    return add_tokenizer(folder)


@pytest.fixture
def folder(clean, tmp_path):
    return shutil.copytree(clean, tmp_path / "mon modèle (1)")


def on_windows(text, encoding):
    return text.replace("\n", "\r\n").encode(encoding)


def save_on_windows(folder, encoding):
    for name in TEXT_FILES:
        (folder / name).write_bytes(on_windows((folder / name).read_text("utf-8"), encoding))


def use_every_file(model):
    with InferenceEngine(model, device="cpu", threads=1) as engine:
        return (
            engine.chat_prompt(MESSAGES),
            engine.chat_prompt(MESSAGES, tools=[{"name": "f"}]),
            engine.chat(MESSAGES, regex="[a-z]{12}").token_ids,
        )


def run(*words, **options):
    return subprocess.run(words, capture_output=True, **options)


def output_of(*words, **options):
    result = run(*words, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def results(cli):
    def results(model):
        flags = ("--max-tokens=12", "--device=cpu", "--threads=1")
        return use_every_file(model), output_of(cli, "generate", model, "Ça", *flags)

    return results


@pytest.fixture(scope="module")
def expected(clean, results):
    return results(clean)


# The same result


@pytest.mark.parametrize("encoding", SAVED_AS)
def test_every_file_of_a_model_may_be_saved_on_windows(folder, results, expected, encoding):
    save_on_windows(folder, encoding)
    assert results(folder) == expected


def test_auto_gptqs_settings_may_be_saved_on_windows(tmp_path):
    model = random_model("llama", "fp16", num_hidden_layers=1)
    layouts.save_quantized(
        model, tmp_path, None, layouts.gptq_v1, lambda name: None if name == "lm_head" else {}
    )
    edit_json(tmp_path / "config.json", drop=["quantization_config"])
    for encoding in SAVED_AS:
        settings = on_windows('{\n"bits": 4,\n"group_size": 64\n}\n', encoding)
        (tmp_path / "quantize_config.json").write_bytes(settings)
        with InferenceEngine(tmp_path, device="cpu") as engine:
            assert (engine.info.precision, engine.info.group_size) == ("int4", 64)


def test_links_into_a_read_only_store_serve_as_files(folder, tmp_path, results, expected):
    (blobs := tmp_path / "blobs").mkdir()
    for number, name in enumerate(contents(folder)):
        blob = (folder / name).rename(blobs / str(number))
        (folder / name).symlink_to(os.path.relpath(blob, (folder / name).parent))
    with read_only(tmp_path) as as_user:
        assert as_user(results, folder) == expected


def test_quantize_writes_the_same_folder_from_such_files(clean, folder, tmp_path):
    plain = quantize(clean, tmp_path / "plain", **QUICK)
    save_on_windows(folder, "utf-8-sig")
    with read_only(folder) as as_user:
        result = as_user(quantize, folder, tmp_path / "quantifié 4", **QUICK)
        with pytest.raises(Error, match=r"cannot write .*\(Permission denied\).*another folder"):
            as_user(quantize, folder, folder / "int4", **QUICK)
    assert contents(result) == contents(plain)
    assert (result / TOOL_TEMPLATE).read_text("utf-8") == SMALL_FILES[TOOL_TEMPLATE]


def test_perplexity_is_that_of_the_text_however_it_was_saved(cli, clean, tmp_path):
    file = tmp_path / "un été.txt"
    figures = set()
    for saved in [TEXT.encode(), *(on_windows(TEXT, encoding) for encoding in SAVED_AS)]:
        file.write_bytes(saved)
        report = output_of(cli, "perplexity", clean, file, "--json", "--device=cpu", "--windows=1")
        figures.add(json.loads(report)["perplexity"])
    assert len(figures) == 1


# Chat


def chat_command(model, *flags):
    return [*WARPFUSE, "chat", model, "--device=cpu", "--threads=1", *flags]


def reply_to(model, line, system, **constraint):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": line}]
    with InferenceEngine(model, device="cpu", threads=1) as engine:
        return engine.chat(messages, **constraint).text


def test_chat_reads_a_pipe_and_a_schema_from_windows_in_an_ascii_locale(folder):
    encoding = "utf-8-sig"
    schema = json.dumps({"type": "string", "pattern": "^é[a-z]{20}$"}, ensure_ascii=False, indent=1)
    (file := folder / "schéma.json").write_bytes(on_windows(schema, encoding))
    printed = output_of(
        *chat_command(folder, "--system", "Sé breve", "--json-schema", file),
        input=on_windows("Ça va?\n/exit\nunread\n", encoding),
        env=os.environ | ASCII_LOCALE,
    )
    assert printed.decode() == reply_to(folder, "Ça va?", "Sé breve", json_schema=schema) + "\n"


def test_chat_edits_whole_characters_on_a_terminal(clean):
    pattern = "é[a-z]{20}"
    wanted = reply_to(clean, "Ça va?", "", regex=pattern).encode()
    screen, terminal = pty.openpty()
    with subprocess.Popen(
        chat_command(clean, "--system=", "--regex", pattern),
        **dict.fromkeys(["stdin", "stdout", "stderr"], terminal),
        env=os.environ | {"LC_ALL": "C.UTF-8", "TERM": "xterm"},
    ) as process:

        def read_to_the_prompt(lines):
            seen = b""
            while not (seen.count(b"\n") >= lines and seen.endswith(b"> ")):
                assert select.select([screen], [], [], 60)[0], seen
                seen += os.read(screen, 4096)
            return seen

        try:
            os.close(terminal)
            read_to_the_prompt(1)
            os.write(screen, "Ça vaé\x7f?\r".encode())
            assert wanted in read_to_the_prompt(2)
        finally:
            process.kill()
            os.close(screen)


def test_chat_ends_quietly_when_its_reader_leaves(clean):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        words = chat_command(clean, "--max-tokens=2")
        result = subprocess.run(words, input=b"a", stdout=pipe, stderr=subprocess.PIPE)
    assert result.returncode == 0
    assert result.stderr.count(b"\n") == 1  # which names the device


# One sentence


def test_a_full_disk_is_named_by_both_commands(cli, clean):
    for words in ([cli, "generate", clean, "-"], chat_command(clean)):
        with Path("/dev/full").open("wb") as full:
            result = subprocess.run(
                [*words, "--max-tokens=2"], input=b"a", stdout=full, stderr=subprocess.PIPE
            )
        assert result.returncode == 1
        assert result.stderr.decode().splitlines()[1:] == [
            "warpfuse: cannot write to standard output: No space left on device; make room, or "
            "send it elsewhere"
        ]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_text_that_is_not_utf8_is_named_with_its_cure(cli, folder, encoding):
    (file := folder / "text").write_bytes(saved := "Ça va?\n".encode(encoding))
    for words, name in [
        ([cli, "tokenize", folder, "--prompt-file", file], file),
        (chat_command(folder, "--json-schema", file), file),
        (chat_command(folder), "standard input"),
    ]:
        result = run(*words, input=saved)
        assert (result.returncode, result.stdout) == (1, b"")
        sentence = result.stderr.decode().splitlines()[-1]
        assert sentence.startswith(f"warpfuse: {name} is not UTF-8 text")
        assert sentence.endswith("; convert it with `iconv -f ENCODING -t UTF-8`")
    file.replace(folder / "config.json")
    with pytest.raises(ModelError, match=r"config\.json is not UTF-8 text.*iconv"):
        InferenceEngine(folder)


@pytest.mark.parametrize(("closing", "name"), [("<&-", "input"), (">&-", "output")])
def test_a_closed_stream_is_named_by_both_commands(cli, clean, closing, name):
    generate = ["generate", clean, "-"]
    for words in ([cli, *generate], [*WARPFUSE, *generate], chat_command(clean)):
        result = run("sh", "-c", f'"$@" --max-tokens=2 {closing}', "sh", *words, input=b"a")
        assert (result.returncode, result.stdout) == (1, b"")
        notes = "(warpfuse: generate continues .*\n)?(llama .*\n)?"
        error = f"warpfuse: standard {name} is closed; .*\n"
        assert re.fullmatch(notes + error, result.stderr.decode())


def test_too_many_open_files_are_named_as_the_cause(clean):
    source = """
        import contextlib, os, resource, sys
        from warpfuse.cli import main

        main(["chat", "./absent"])  # which imports what Python would fail to open
        sys.stderr = sys.stdout
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with contextlib.suppress(OSError):
            while True:
                os.dup(0)
        assert main(["generate", sys.argv[1], "a"]) == main(["chat", sys.argv[1]]) == 1
    """
    sentences = run_python(source, clean).splitlines()
    assert len(sentences) == 2
    for sentence in sentences:
        assert re.fullmatch("warpfuse: .*Too many open files.*; .*`ulimit -n`", sentence)


def shown_on_a_terminal(words, **options):
    screen, terminal = pty.openpty()
    tty.setraw(terminal)
    with os.fdopen(screen, "rb", buffering=0) as shown, os.fdopen(terminal, "wb") as output:
        subprocess.run(words, stdout=output, stderr=output, **options)
        return shown.read(4096).decode()


def test_a_terminal_is_shown_a_models_control_characters_as_text(clean):
    flag = r"--regex=\x1bc\x07\ra\t\x7f\x9bé"
    for words in ([*WARPFUSE, "generate", clean, "a", flag], chat_command(clean, flag)):
        shown = shown_on_a_terminal(words, input=b"a")
        assert "\n\\u001bc\\u0007\\u000da\t\\u007f\\u009bé\n" in shown
        assert output_of(*words, input=b"a").decode() == "\x1bc\x07\ra\t\x7f\x9bé\n"


def test_an_error_shows_control_characters_as_text(cli, tmp_path):
    model = tmp_path / "\x1b]52;c;eA==\x07 \x9b2J é"
    for words in ([cli, "info", model], chat_command(model)):
        assert r"\u001b]52;c;eA==\u0007 \u009b2J é" in shown_on_a_terminal(words)


def leave_a_pointer(file):
    file.write_text(LFS_POINTER)


def cut_off(file):
    file.write_bytes(file.read_bytes()[:-8])


def break_the_link(file):
    file.unlink()
    file.symlink_to("../blobs/removed")


@pytest.mark.parametrize("name", [SHARD, *TEXT_FILES])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (leave_a_pointer, "is a Git LFS pointer.*; run `git lfs pull`"),
        (break_the_link, "links to a file that is missing; .*download the model again"),
        (cut_off, "(is cut off|is not JSON|cannot be compiled).*download (it|the model) again"),
    ],
    ids=["pointer", "link", "cut"],
)
def test_each_damaged_file_is_named(folder, name, damage, message):
    damage(folder / name)
    with pytest.raises(ModelError, match=message) as caught:
        use_every_file(folder)
    is_compiled = damage is cut_off and name.endswith(".jinja")
    assert ("the chat template of" if is_compiled else name) in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("name", [name for name in TEXT_FILES if name.endswith(".json")])
def test_each_json_file_is_held_to_the_limits(folder, name):
    (folder / name).write_text('{"a": ' + "[" * 64 + "]" * 64 + "}")
    with pytest.raises(ModelError, match=f"{name} nests more than 64 levels"):
        use_every_file(folder)
    os.truncate(folder / name, 100_000_001)
    with pytest.raises(ModelError, match=f"{name} has 100000001 bytes"):
        use_every_file(folder)


def only(name):
    def keep(folder):
        for file in [*folder.glob("*.safetensors*"), folder / "tokenizer.json"]:
            file.unlink()
        (folder / name).touch()

    return keep


@pytest.mark.parametrize(
    ("change", "given", "message"),
    [
        (lambda folder: leave_a_pointer(folder / SHARD), "", "Git LFS pointer.*; run `git lfs"),
        (lambda folder: cut_off(folder / SHARD), "", "is cut off.*; download it again"),
        (only("model.safetensors.part"), "", "has no model.safetensors.*download the model"),
        (only("pytorch_model.bin"), "", "is a PyTorch pickle.*; load .* save_pretrained"),
        (only("mmproj-F16.gguf"), "", "only goes with a model; give the model's own file"),
        (only("tiny-Q4_0.gguf"), "tiny-Q4_0.gguf", "tiny-Q4_0.gguf .*; download the file again"),
        (only("snapshots"), "", 'hub\'s cache; give one of the folders in its "snapshots"'),
        (only("other"), "acme/tiny", "No such file.*; check the path, .*`warpfuse download`"),
    ],
    ids=["pointer", "cut", "unfinished", "bin", "gguf-folder", "gguf", "cache-entry", "absent"],
)
def test_python_and_the_commands_give_one_sentence(cli, folder, capsys, change, given, message):
    change(folder)
    model = folder / given
    with pytest.raises(ModelError, match=message) as caught:
        InferenceEngine(model)
    sentence = f"warpfuse: {caught.value}\n"
    assert sentence.count("\n") == 1

    assert main(["chat", str(model)]) == 1
    assert capsys.readouterr() == ("", sentence)
    commands = ["generate"] if (folder / "tokenizer.json").exists() else ["generate", "tokenize"]
    for command in commands:
        result = run(cli, command, model, "a")
        assert (result.returncode, result.stdout, result.stderr.decode()) == (1, b"", sentence)


@pytest.mark.parametrize("name", ["", SHARD, "chat_template.jinja"])
def test_what_may_not_be_read_is_named(folder, name):
    path = folder / name
    with read_only(folder) as as_user:
        path.chmod(0)
        try:
            with pytest.raises(ModelError, match=f"{re.escape(str(path))}: .*; get permission"):
                as_user(use_every_file, folder)
        finally:
            path.chmod(0o700)
