"""Downloading, through the real huggingface_hub client and a hub that exists only in memory."""

import errno
import hashlib
import json
import re
import resource
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx
import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils._http import default_client_factory

from permissions import read_only
from processes import run_python
from warpfuse import InferenceEngine, ModelError, cli, download, hub

INDEX = "model.safetensors.index.json"
SMALL_FILES = {
    "config.json": b'{"model_type": "llama"}',
    "generation_config.json": b'{"eos_token_id": 2}',
    "tokenizer.json": b'{"model": {}}',
    "tokenizer_config.json": b'{"bos_token": "<s>"}',
    "chat_template.jinja": b"{{ messages }}",
    "LICENSE.txt": b"the terms",
}
SINGLE = {**SMALL_FILES, "model.safetensors": b"all the weights"}
SHARDS = {"part-1.safetensors": b"first half", "part-2.safetensors": b"second half"}
SHARDED = {
    **SMALL_FILES,
    **SHARDS,
    INDEX: json.dumps({"weight_map": dict(zip("abc", [*SHARDS, *SHARDS], strict=False))}).encode(),
}
CLUTTER = {
    "README.md": b"a model card",
    "pytorch_model.bin": b"a pickle",
    "consolidated.safetensors": b"the weights again",
    "LICENSES/other.txt": b"the terms of something else",
    "onnx/config.json": b"another config",
    "modeling_custom.py": b"import os",
}


class FakeHub:
    """Answers the two requests of a download: a repository's listing, and one of its files."""

    def __init__(self):
        self.revisions = {}  # (model, branch or commit) -> (commit, files)
        self.gated = set()
        self.failure = None  # request -> response, or None to answer it as usual
        self.requests = []

    def publish(self, model, files, branch="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.revisions[model, branch] = self.revisions[model, commit] = (commit, files)

    def downloads(self):
        paths = [request.url.path for request in self.requests if request.method == "GET"]
        return sorted(path.split("/", 5)[5] for path in paths if "/resolve/" in path)

    def __call__(self, request):
        self.requests.append(request)
        if self.failure and (response := self.failure(request)):
            return response
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?", request.url.path)
        match = listing or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", request.url.path)
        if not match:
            return httpx.Response(404)
        model, revision = match[1], match[2] or "main"
        if (model, "main") not in self.revisions:
            return httpx.Response(401, headers={"X-Error-Code": "RepoNotFound"})
        if (model, revision) not in self.revisions:
            return httpx.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        commit, files = self.revisions[model, revision]
        if listing:
            siblings = [{"rfilename": name} for name in files]
            if request.url.params.get("blobs"):
                siblings = [{"rfilename": name, "size": len(files[name])} for name in files]
            return httpx.Response(200, json={"id": model, "sha": commit, "siblings": siblings})
        if model in self.gated:
            return httpx.Response(401, headers={"X-Error-Code": "GatedRepo"})
        content = files[match[3]]
        headers = {
            "X-Repo-Commit": commit,
            "ETag": hashlib.sha256(content).hexdigest(),
            "Content-Length": str(len(content)),
        }
        return httpx.Response(200, headers=headers, content=content * (request.method == "GET"))


def no_network(request):
    raise httpx.ConnectError("Name or service not known")


def login_page(request):
    return httpx.Response(200, html="<!DOCTYPE html>")


def drop_the_weights(request):
    if request.method == "GET" and request.url.path.endswith(".safetensors"):
        raise httpx.ReadError("Connection reset by peer")


def shorten_the_weights(request):
    if request.method == "GET" and request.url.path.endswith(".safetensors"):
        return httpx.Response(200, content=b"all")


def fail_after_the_listing(request):
    if "/resolve/" in request.url.path:
        return httpx.Response(403)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.fixture
def fake_hub(monkeypatch, tmp_path):
    fake = FakeHub()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(fake)))
    yield fake
    huggingface_hub.set_client_factory(default_client_factory)


@pytest.mark.parametrize("needed", [SINGLE, SHARDED], ids=["single", "sharded"])
@pytest.mark.parametrize("to", [None, "my models/naïve"], ids=["cache", "folder"])
def test_only_the_needed_files_are_fetched_and_only_once(fake_hub, needed, to):
    fake_hub.publish("acme/tiny", {**CLUTTER, "model.safetensors": b"stale", **needed})
    folder = download("acme/tiny", to=to)
    assert contents(folder) == needed
    assert to is None or folder == Path(to)
    assert fake_hub.downloads() == sorted(needed)

    assert download("acme/tiny", to=to) == folder
    assert fake_hub.downloads() == sorted(needed)


@pytest.mark.parametrize(
    ("config", "culprit"),
    [
        ({"model_type": "gemma3"}, "gemma3"),
        ({"model_type": "phi3", "rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"model_type": "llama", "quantization_config": {"bits": 4}}, "quantization_config"),
        (
            {"model_type": "llama", "quantization_config": {"quant_method": "gptq", "bits": 3}},
            "bits",
        ),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(fake_hub, config, culprit):
    fake_hub.publish("acme/other", {**SINGLE, "config.json": json.dumps(config).encode()})
    with pytest.raises(ModelError, match=culprit):
        InferenceEngine("acme/other")
    assert fake_hub.downloads() == ["config.json"]


def test_auto_gptqs_settings_are_fetched_and_checked_before_the_weights(fake_hub):
    usable = {**SINGLE, "quantize_config.json": b'{"bits": 4}'}
    fake_hub.publish("acme/three", {**SINGLE, "quantize_config.json": b'{"bits": 3}'})
    fake_hub.publish("acme/four", usable)
    with pytest.raises(ModelError, match='"bits" is 3'):
        download("acme/three")
    assert fake_hub.downloads() == ["config.json", "quantize_config.json"]
    assert contents(download("acme/four", to="four")) == usable


def test_a_revision_is_honoured_online_and_offline(fake_hub):
    older = {**SINGLE, "model.safetensors": b"older weights"}
    fake_hub.publish("acme/tiny", SINGLE)
    fake_hub.publish("acme/tiny", older, branch="v1")
    for local_files_only in (False, True):
        for revision, files in (("v1", older), (None, SINGLE)):
            folder = download("acme/tiny", revision=revision, local_files_only=local_files_only)
            assert contents(folder) == files


@pytest.mark.parametrize(
    "failure",
    [no_network, lambda _: httpx.Response(503), lambda _: httpx.Response(429), login_page],
    ids=["no network", "outage", "rate limit", "login page"],
)
def test_a_cached_model_survives_the_hub(fake_hub, failure):
    fake_hub.publish("acme/tiny", SHARDED)
    folder = download("acme/tiny")
    fake_hub.failure = failure
    assert download("acme/tiny") == folder
    assert contents(download("acme/tiny", to="copy")) == SHARDED


@pytest.fixture
def download_in_a_new_process(fake_hub, tmp_path):
    """Gives the files of the folder, and whether huggingface_hub was imported."""

    class Relay(BaseHTTPRequestHandler):
        def do_GET(self):
            reply = fake_hub(httpx.Request(self.command, f"http://hub{self.path}"))
            self.send_response(reply.status_code)
            for header in reply.headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(reply.content)

        do_HEAD = do_GET

    def run(**settings):
        source = (
            "import sys, warpfuse; "
            "print(warpfuse.download('acme/tiny'), 'huggingface_hub' in sys.modules, sep='|')"
        )
        settings |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "no_proxy": "*"}
        settings = {"HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": str(tmp_path / "cache"), **settings}
        output = run_python(source, **settings)
        folder, imported = output.strip().split("|")
        return contents(Path(folder)), imported == "True"

    with HTTPServer(("127.0.0.1", 0), Relay) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield run
        server.shutdown()


def test_the_client_is_imported_only_when_there_is_something_to_fetch(
    fake_hub, download_in_a_new_process
):
    fake_hub.publish("acme/tiny", SHARDED)
    folder = download("acme/tiny")
    fake_hub.requests.clear()
    assert download_in_a_new_process() == (SHARDED, False)
    assert download_in_a_new_process(HF_HUB_OFFLINE="1") == (SHARDED, False)
    assert len(fake_hub.requests) == 1

    (folder / "part-2.safetensors").write_bytes(b"sec")
    assert download_in_a_new_process() == (SHARDED, True)
    (folder / "chat_template.jinja").unlink()
    assert download_in_a_new_process() == (SHARDED, True)
    fake_hub.publish("acme/tiny", SINGLE)
    assert download_in_a_new_process() == (SINGLE, True)


def test_local_files_only_sends_no_request(fake_hub):
    fake_hub.publish("acme/tiny", SINGLE)
    with pytest.raises(ModelError, match=r"not in the cache.*warpfuse download acme/tiny"):
        download("acme/tiny", local_files_only=True)
    assert not fake_hub.requests

    folder = download("acme/tiny", to="folder")
    fake_hub.requests.clear()
    assert download("acme/tiny", to="folder", local_files_only=True) == folder
    assert not fake_hub.requests


def test_offline_mode_uses_the_cache_or_names_itself(fake_hub, monkeypatch):
    fake_hub.publish("acme/tiny", SINGLE)
    folder = download("acme/tiny")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    huggingface_hub.set_client_factory(default_client_factory)  # which is what enforces that mode
    assert download("acme/tiny") == folder
    with pytest.raises(ModelError, match="unset HF_HUB_OFFLINE"):
        download("acme/other")


def test_an_interrupted_download_is_no_model_until_it_is_resumed(fake_hub):
    def interrupt(request):
        if request.url.path.endswith("part-2.safetensors"):
            raise KeyboardInterrupt

    fake_hub.publish("acme/tiny", SHARDED)
    fake_hub.failure = interrupt
    with pytest.raises(KeyboardInterrupt):
        download("acme/tiny")
    with pytest.raises(ModelError, match="not all of it"):
        download("acme/tiny", local_files_only=True)

    fake_hub.failure = None
    assert contents(download("acme/tiny")) == SHARDED
    assert fake_hub.downloads() == sorted(SHARDED)


@pytest.mark.parametrize("to", [None, "folder"])
def test_weights_that_were_cut_off_later_are_fetched_again(fake_hub, to):
    fake_hub.publish("acme/tiny", SHARDED)
    for folder in (download("acme/tiny"), download("acme/tiny", to=to)):
        (folder / "part-2.safetensors").write_bytes(b"sec")
    assert contents(download("acme/tiny", to=to)) == SHARDED


def test_a_clone_from_windows_gets_the_weights_that_its_pointers_stand_for(fake_hub):
    files = {**SINGLE, "config.json": b'{\n"model_type": "llama"\n}\n'}
    fake_hub.publish("acme/tiny", files)
    (clone := Path("clone")).mkdir()
    (clone / "config.json").write_bytes(files["config.json"].replace(b"\n", b"\r\n"))
    (clone / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert contents(download("acme/tiny", to=clone)) == files


def test_an_index_may_come_from_windows(fake_hub):
    files = {**SHARDED, INDEX: f"{SHARDED[INDEX].decode()}\r\n".encode("utf-8-sig")}
    fake_hub.publish("acme/tiny", files)
    assert contents(download("acme/tiny")) == files


def test_a_read_only_cache_serves_what_it_has(fake_hub):
    fake_hub.publish("acme/tiny", SHARDED)
    fake_hub.publish("acme/other", SINGLE)
    folder = download("acme/tiny")
    with read_only(Path("cache")) as as_user:
        assert as_user(download, "acme/tiny") == folder
        fake_hub.publish("acme/tiny", SINGLE)
        assert as_user(download, "acme/tiny") == folder
        with pytest.raises(ModelError, match=r"cannot save acme/other .*Permission.*HF_HOME"):
            as_user(download, "acme/other")


def test_a_folder_that_holds_another_model_is_left_alone(fake_hub):
    fake_hub.publish("acme/tiny", SHARDED)
    fake_hub.publish("acme/other", {**SINGLE, "config.json": b'{"model_type": "gpt2"}'})
    folder = download("acme/tiny", to="folder")
    with pytest.raises(ModelError, match="folder holds another model"):
        download("acme/other", to="folder")
    assert contents(folder) == SHARDED


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({**SMALL_FILES, "pytorch_model.bin": b"x"}, "only pickled PyTorch weights.*safetensors"),
        ({"tiny-Q4_0.gguf": b"x"}, "only GGUF weights.*converted from"),
        ({"adapter_model.safetensors": b"x"}, "has no config.json"),
        ({**SMALL_FILES, "other.safetensors": b"x"}, "has no model.safetensors"),
        ({**SHARDED, INDEX: b'{"weight_map": '}, "index.json of acme/tiny is damaged"),
        ({**SHARDED, INDEX: b'{"weight_map": [1]}'}, "index.json of acme/tiny is damaged"),
        ({**SHARDED, INDEX: b'{"weight_map": {"a": "../../x"}}'}, "lacks ../../x"),
    ],
)
def test_an_unusable_repository_is_refused_before_its_weights_are_fetched(fake_hub, files, message):
    fake_hub.publish("acme/tiny", files)
    with pytest.raises(ModelError, match=message):
        download("acme/tiny")
    assert set(fake_hub.downloads()) <= {"config.json", INDEX}


@pytest.mark.parametrize(
    ("model", "revision", "failure", "message"),
    [
        ("acme/tinny", None, None, "acme/tinny is neither a local path nor a model.*spelling"),
        ("acme/a--b", None, None, "acme/a--b is neither a local path nor a model"),
        ("acme/gated", None, None, "acme/gated is gated; accept its terms.*HF_TOKEN"),
        ("acme/tiny", "v9", None, "acme/tiny has no revision 'v9'"),
        ("acme/tiny", None, no_network, r"cannot download acme/tiny \(Name or.*network"),
        ("acme/tiny", None, lambda _: httpx.Response(503), "HTTP 503 for acme/tiny; try again"),
        ("acme/tiny", None, login_page, "a web page answered.*; sign in to the network"),
        ("acme/tiny", None, fail_after_the_listing, "HTTP 403 for acme/tiny; check .* access"),
        ("acme/tiny", None, drop_the_weights, r"\(Connection reset by peer\); check .* retry"),
        ("acme/tiny", None, shorten_the_weights, "of size 15 but has size 3.*; check .* retry"),
    ],
)
def test_a_failed_download_gets_one_sentence(fake_hub, capsys, model, revision, failure, message):
    fake_hub.publish("acme/tiny", SINGLE)
    fake_hub.publish("acme/gated", SINGLE)
    fake_hub.gated.add("acme/gated")
    fake_hub.failure = failure
    with pytest.raises(ModelError, match=message) as caught:
        InferenceEngine(model, revision=revision)
    assert "\n" not in str(caught.value)

    flags = [] if revision is None else ["--revision", revision]
    assert cli.main(["download", model, *flags]) == 1
    assert capsys.readouterr().err.endswith(f"warpfuse: {caught.value}\n")


def test_a_full_disk_is_named(fake_hub, monkeypatch):
    def write(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    fake_hub.publish("acme/tiny", SINGLE)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", write)
    with pytest.raises(ModelError, match=r"cannot save acme/tiny in .*cache \(No space left"):
        download("acme/tiny")


@pytest.mark.parametrize("to", [None, "folder"])
def test_weights_that_do_not_fit_leave_no_model(fake_hub, to):
    files = {**SINGLE, "model.safetensors": bytes(2_000_000)}
    fake_hub.publish("acme/tiny", files)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        with pytest.raises(ModelError, match=r"cannot save acme/tiny .*too large\); make room"):
            download("acme/tiny", to=to)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(Path().rglob("model.safetensors"))
    assert contents(download("acme/tiny", to=to)) == files


@pytest.mark.parametrize(
    "model", ["acme/tiny", Path("acme/absent"), "./absent", "/absent", "a/b/c", "x.safetensors"]
)
def test_a_path_never_reaches_the_hub(fake_hub, model):
    Path("acme/tiny").mkdir(parents=True)
    assert hub.resolve(model) == Path(model)
    assert not fake_hub.requests


def test_the_download_command_prints_the_folder_or_one_error(fake_hub, capsys):
    fake_hub.publish("acme/tiny", SINGLE)
    assert cli.main(["download", "acme/tiny", "--to", "here"]) == 0
    assert capsys.readouterr().out == "here\n"
    assert contents(Path("here")) == SINGLE

    assert cli.main(["download", "acme/tinny"]) == 1
    output, errors = capsys.readouterr()
    assert output == ""
    assert re.fullmatch("warpfuse: acme/tinny is neither .*\n", errors)
