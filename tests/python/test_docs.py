"""Runs the examples of the README and of docs/, and checks their flags and links.

Each example runs alone, in a new folder. A path wins over a hub id, so links there stand for the
models, and the hub is never asked. Commands that install or build are left to scripts/test.sh and
tests/package.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import pytest

from servers import serving
from warpfuse.cli import NATIVE_COMMANDS, _parser, main
from warpfuse.cli.vllm_flags import refuse_vllm_flags

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
SOURCE_PATH = re.compile(
    r"(?<![\w/-])(?:benchmarks|cmake|cuda|engine|examples|scripts|tests)/[\w./-]*\w"
)

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
ADDRESS = "http://127.0.0.1:8000"
CARDS = (8, 12, 16, 24, 48, 80)  # GB


@dataclass(frozen=True)
class Example:
    page: Path
    line: int
    code: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    def arguments_of(self, *programs):
        """Those of each shell command that runs one of the programs."""
        found = []
        for line in self.code.replace("\\\n", " ").splitlines():
            words = iter(shlex.split(line, comments=True))
            if any(word in programs for word in words):
                found.append(list(takewhile(lambda word: word not in ("|", ">", "&&"), words)))
        return found

    @property
    def commands(self):
        return self.arguments_of("warpfuse", "scripts/run.sh")


def examples(language):
    return [
        Example(page, text.count("\n", 0, block.start(2)) + 1, block[2])
        for page in PAGES
        for text in [page.read_text()]
        for block in FENCE.finditer(text)
        if block[1] == language
    ]


def run(*command):
    """As if there were no GPU and no hub."""
    return subprocess.run(
        command,
        input="What is the capital of France?\n",
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )


def warpfuse(*arguments):
    return run(sys.executable, "-m", "warpfuse", *arguments)


@pytest.fixture(scope="module")
def tiny_folder(tmp_path_factory):
    from tiny_models import random_model
    from tokenizer_styles import qwen

    folder = tmp_path_factory.mktemp("tiny")
    tokenizer = qwen()
    sizes = {"vocab_size": tokenizer.get_vocab_size(), "hidden_size": 64, "num_hidden_layers": 1}
    random_model("llama", "fp16", **sizes).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def folder(example, tmp_path, monkeypatch, gpt2_folder, smollm2_folder, tiny_folder):
    """Works in a folder with what the examples name."""
    models = {GPT2: gpt2_folder, SMOLLM2: smollm2_folder, "MODEL": tiny_folder}
    models[GRANITE] = smollm2_folder  # a tenth of its size; test_parity_real.py runs the real one
    if example.page.name == "quantize.md":
        models[SMOLLM2] = tiny_folder  # the real one takes minutes
    for name, model in models.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(model)
    for name in ("text.txt", "wikitext2-test.txt"):
        (tmp_path / name).write_text(PAGES[0].read_text()[:3000])
    (tmp_path / "reviews.txt").write_text("It broke.\nIt works perfectly.\n")
    line = {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "a"}}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def server(smollm2_folder):
    with serving(smollm2_folder, "--model-name", "local") as running:
        yield running


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize("example", examples("python"), ids=str)
def test_a_python_example_prints_or_asserts_its_result(example, request, capsys):
    code = example.code
    if re.search(r"^(from|import) ray\b", code, re.MULTILINE):
        pytest.skip("needs Ray and a GPU; test_ray.py runs it with replicas on the CPU")
    if ADDRESS in code:
        code = code.replace(ADDRESS, request.getfixturevalue("server").url)
    blank_lines = "\n" * (example.line - 1)  # so that a traceback shows the page's own lines
    exec(compile(blank_lines + code, example.page, "exec"), {"__name__": "__main__"})
    assert capsys.readouterr().out.strip() or "assert " in code


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize("example", [each for each in examples("sh") if each.commands], ids=str)
def test_the_warpfuse_commands_of_an_example_work(example):
    for arguments in example.commands:
        measures = example.page.name == "benchmarks.md" or "--shape" in arguments
        if arguments[0] in NATIVE_COMMANDS and measures:
            # Too large to run here. It stops for want of a GPU, and a wrong argument gives 2.
            done = warpfuse(*arguments, "--device", "cuda")
            assert done.returncode == 1, (arguments, done.stderr)
        elif arguments[0] == "serve" or measures:
            assert _parser().parse_args(arguments).model
        else:
            done = warpfuse(*arguments)
            assert done.returncode == 0, (arguments, done.stderr)
            assert Path("out.jsonl").read_text() if arguments[0] == "batch" else done.stdout.strip()


@pytest.mark.parametrize(
    "example", [each for each in examples("sh") if each.arguments_of("curl")], ids=str
)
def test_the_server_answers_curl(example, server):
    for arguments in example.arguments_of("curl"):
        assert arguments[0].startswith(ADDRESS)
        done = run("curl", arguments[0].replace(ADDRESS, server.url), *arguments[1:])
        assert '"choices"' in done.stdout, done


def test_the_pages_have_the_flags_that_the_commands_have(capsys):
    for command in NATIVE_COMMANDS:
        main([command, "--help"])
    for command in ("download", "quantize", "chat", "batch", "serve"):
        with pytest.raises(SystemExit):
            main([command, "--help"])
    real = set(FLAG.findall(capsys.readouterr().out))
    pages = ("cli.md", "chat.md", "server.md", "quantize.md")
    described = {flag for page in pages for flag in FLAG.findall((DOCS / page).read_text())}
    assert described - {"--flag"} == real


def table(page, heading):
    """The cells of the first table under a heading, without its head."""
    below = (DOCS / page).read_text().partition(f"# {heading}\n")[2]
    rows = re.search(r"(^\|.*\n)+", below, re.MULTILINE)[0].splitlines()[2:]
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in rows]


def test_the_command_has_the_same_advice_for_the_flags_of_vllm():
    for theirs, ours in table("migrating.md", "From vLLM"):
        for flag in FLAG.findall(theirs):
            advice = "|".join(FLAG.findall(ours)) or "leave it out|one GPU"
            with pytest.raises(ValueError, match=advice):
                refuse_vllm_flags([flag])


def gigabytes(cli, shape, precision):
    """Of the weights, and of one request's KV cache. A cache too large to fit has both reported."""
    context, pool = {"gpt2": 1024, "smollm2-135m": 8192}.get(shape, 32768), 2**30
    sizes = ["--max-context", str(context), "--kv-cache-tokens", str(pool)]
    refusal = run(cli, "bench", "--shape", shape, "--precision", precision, *sizes).stderr
    found = re.search(r"weights take (\d+) bytes .* KV cache (\d+) bytes", refusal)
    assert found, refusal
    return int(found[1]) / 1e9, int(found[2]) / 1e9 * context / pool


@pytest.mark.parametrize("row", table("choosing.md", "Models"), ids=lambda row: row[0].strip("`"))
def test_a_model_takes_the_memory_that_its_row_says(row, cli):
    model, card, *sizes, _ = row
    shapes = json.loads(run(cli, "info", "--json").stdout)["shapes"]
    [shape] = [name for name in shapes if name in model.lower().replace("-coder", "")]
    stored, _ = gigabytes(cli, shape, "fp16" if shape == "gpt2" else "auto")
    int8, _ = gigabytes(cli, shape, "int8")
    int4, cache = gigabytes(cli, shape, "int4")
    assert list(map(float, sizes)) == pytest.approx([stored, int8, int4, cache], abs=0.1)
    assert int(card) == min(each for each in CARDS if each >= int4 + cache / 0.85 + 2)


@pytest.mark.parametrize(("language", "name"), [("cmake", "CMakeLists.txt"), ("cpp", "main.cpp")])
def test_the_cpp_example_is_the_one_that_is_built(language, name):
    shown = [each.code for each in examples(language) if each.page.name == "cpp.md"]
    assert shown == [(ROOT / "examples" / "cpp" / name).read_text()]


def prose(page):
    return FENCE.sub("", page.read_text())


def links(page):
    """Each file that a page points to, with the anchor or ""."""
    for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    for file, anchor in links(page):
        assert file.exists()
        assert not anchor or anchor in anchors(file), file
    for path in SOURCE_PATH.findall(page.read_text()):
        assert (ROOT / path).exists()


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert set(others) <= {file for file, _ in links(readme)}
