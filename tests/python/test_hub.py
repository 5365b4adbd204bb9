"""Downloading, through the real huggingface_hub client and a hub on loopback."""

import hashlib
import json
import os
import re
import resource
import shutil
import warnings
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants, hf_api

from mock_hub import HANG_UP, MockHub, Reply, serving
from permissions import read_only
from processes import run_python
from warpfuse import InferenceEngine, ModelError, cli, download
from warpfuse.hub import resolve

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

MODEL = "acme/tiny"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SMALL_FILES = {
    "config.json": b'{"model_type": "llama"}',
    "generation_config.json": b'{"eos_token_id": 2}',
    "tokenizer.json": b'{"model": {}}',
    "tokenizer_config.json": b'{"bos_token": "<s>"}',
    "added_tokens.json": b'{"<x>": 7}',
    "chat_template.jinja": b"{{ messages }}",
    "LICENSE.txt": b"the terms",
}
SINGLE = {**SMALL_FILES, WEIGHTS: b"all the weights"}
SHARDS = {"part-1.safetensors": b"first half", "part-2.safetensors": b"second half"}
SHARD_LIST = json.dumps({"weight_map": dict(zip("abc", [*SHARDS, *SHARDS], strict=False))}).encode()
SHARDED = {**SMALL_FILES, **SHARDS, INDEX: SHARD_LIST}
ADAPTER = {
    "adapter_config.json": json.dumps(
        {"peft_type": "LORA", "base_model_name_or_path": MODEL, "revision": "v1"}
    ).encode(),
    "adapter_model.safetensors": safetensors.numpy.save({"norm.weight": np.zeros(128, np.float32)}),
    "chat_template.jinja": b"{{ messages }}",
}
# Every file differs from its older self, and has a valid form.
NEWER = {name: content + b" " for name, content in SHARDED.items()}
CLUTTER = {
    "README.md": b"a model card",
    "pytorch_model.bin": b"a pickle",
    "consolidated.safetensors": b"the weights again",
    "LICENSES/other.txt": b"the terms of something else",
    "onnx/config.json": b"another config",
    "modeling_custom.py": b"import os",
}

on_hub_and_mirror = pytest.mark.parametrize("hub", ["hub", "mirror"], indirect=True)


def no_network(request):
    return HANG_UP


def login_page(request):
    return Reply(200, b"<!DOCTYPE html>")


def failing(name, reply, methods=("GET",)):
    return lambda request: reply if request.file == name and request.method in methods else None


def failures_at(name):
    yield failing(name, HANG_UP)
    yield failing(name, Reply(200, b"{"))
    yield failing(name, Reply(503), ("HEAD", "GET"))


def with_config(files, **settings):
    return {**files, "config.json": json.dumps({"model_type": "llama"} | settings).encode()}


def without(files, name):
    return {other: content for other, content in files.items() if other != name}


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def write(folder, files):
    (folder := Path(folder)).mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def offline(**options):
    return download(MODEL, local_files_only=True, **options)


@pytest.fixture
def hub(request, monkeypatch, tmp_path):
    with serving(MockHub()) as mock:
        mock.is_mirror = getattr(request, "param", "hub") == "mirror"
        template = mock.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "ENDPOINT", mock.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(hf_api.api, "endpoint", mock.url)
        monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's retries
        yield mock


# What is fetched


@on_hub_and_mirror
@pytest.mark.parametrize("needed", [SINGLE, SHARDED], ids=["single", "sharded"])
@pytest.mark.parametrize("to", [None, "my models/naïve"], ids=["cache", "folder"])
def test_only_the_needed_files_are_fetched_and_only_once(hub, needed, to):
    hub.publish(MODEL, CLUTTER | needed)
    folder = download(MODEL, to=to)
    assert contents(folder) == needed
    assert to is None or (folder == Path(to) and not any(Path("cache").rglob("*.safetensors")))
    assert download(MODEL, to=to) == folder
    assert hub.downloads() == sorted(needed)

    hub.requests.clear()
    assert offline(to=to) == folder
    assert not hub.requests


@on_hub_and_mirror
def test_a_cached_model_costs_two_requests(hub):
    hub.publish(MODEL, without(SINGLE, "chat_template.jinja"))
    download(MODEL)
    hub.requests.clear()
    download(MODEL)
    assert len(hub.requests) == 2


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, {WEIGHTS}),
        ({"transformers_weights": "consolidated.safetensors"}, {"consolidated.safetensors"}),
        ({"transformers_weights": INDEX}, {INDEX, *SHARDS}),
    ],
)
def test_the_weights_are_those_that_transformers_would_load(hub, settings, weights):
    hub.publish(MODEL, with_config(CLUTTER | SHARDED | SINGLE, **settings))
    assert contents(download(MODEL)).keys() - SMALL_FILES.keys() == weights
    assert offline() == download(MODEL)


@pytest.mark.parametrize("to", [None, "folder"], ids=["cache", "folder"])
def test_a_multimodal_model_loads_without_its_shards_of_vision_and_audio(
    hub, tiny_llama_folder, to
):
    config = json.loads((tiny_llama_folder / "config.json").read_text()) | {"model_type": "mistral"}
    tensors = safetensors.numpy.load_file(tiny_llama_folder / WEIGHTS)
    text = {f"language_model.{name}": tensor for name, tensor in tensors.items()}
    shards = dict.fromkeys([*text, "vision_tower.ln_pre.weight"], "both.safetensors") | {
        "model.visual.merger.norm.weight": "vision.safetensors",
        "multi_modal_projector.norm.weight": "vision.safetensors",
        "model.audio_tower.output_proj.weight": "audio.safetensors",
    }
    needed = {
        "config.json": json.dumps({"model_type": "mistral3", "text_config": config}).encode(),
        INDEX: json.dumps({"weight_map": shards}).encode(),
        "both.safetensors": safetensors.numpy.save(text),
    }
    hub.publish(MODEL, needed | {"vision.safetensors": b"eyes", "audio.safetensors": b"ears"})
    download(MODEL, to=to)
    assert hub.downloads() == sorted(needed)
    with (
        InferenceEngine(offline(to=to), device="cpu") as engine,
        InferenceEngine(tiny_llama_folder, device="cpu") as plain,
    ):
        assert (engine.logits([1, 2, 3]) == plain.logits([1, 2, 3])).all()


def test_an_index_may_come_from_windows(hub):
    files = {**SHARDED, INDEX: f"{SHARD_LIST.decode()}\r\n".encode("utf-8-sig")}
    hub.publish(MODEL, files)
    assert contents(download(MODEL)) == files


def test_a_revision_is_honoured_online_and_offline(hub):
    hub.publish(MODEL, NEWER)
    commit = hub.publish(MODEL, SINGLE, branch="v1")
    for local_files_only in (False, True):
        for revision, files in ((commit, SINGLE), ("v1", SINGLE), (None, NEWER)):
            folder = download(MODEL, revision=revision, local_files_only=local_files_only)
            assert contents(folder) == files


@on_hub_and_mirror
def test_an_adapter_brings_the_revision_of_its_base_that_it_names(hub, tiny_llama_folder):
    if hub.is_mirror:  # which does not say that a file is absent
        warnings.filterwarnings("ignore", ".*only the hub can tell")
    hub.publish(MODEL, SINGLE)
    hub.publish(MODEL, contents(tiny_llama_folder), branch="v1")
    hub.publish("acme/tuned", ADAPTER | CLUTTER | {"config.json": b"left by the trainer"})
    for local_files_only in (False, True):
        options = {"device": "cpu", "local_files_only": local_files_only}
        with (
            InferenceEngine("acme/tuned", **options) as alone,
            InferenceEngine(tiny_llama_folder, adapter="acme/tuned", **options) as both,
        ):
            assert not alone.logits([1]).any()  # its final norm has no gain
            assert not both.logits([1]).any()
    assert contents(download("acme/tuned", to="tuned")) == ADAPTER
    assert cli.main(["info", "acme/tuned", "--device", "cpu"]) == 0


def test_a_real_model_loads_by_its_url_in_a_process_of_its_own(hub, tiny_llama_folder):
    hub.is_mirror = True
    hub.publish(MODEL, contents(tiny_llama_folder) | {"tokenizer_config.json": b"{}"})
    source = """
        import sys, warpfuse
        assert "huggingface_hub" not in sys.modules
        print(warpfuse.InferenceEngine(sys.argv[1], device="cpu").logits([1, 2]).tolist())
    """
    settings = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": constants.HF_HUB_CACHE, "no_proxy": "*"}
    with InferenceEngine(tiny_llama_folder, device="cpu") as engine:
        expected = f"{engine.logits([1, 2]).tolist()}\n"
    for mode in "01":
        assert run_python(source, f"{hub.url}/{MODEL}", HF_HUB_OFFLINE=mode, **settings) == expected


# Names


@pytest.mark.parametrize(
    ("url", "files"),
    [
        ("https://huggingface.co/acme/tiny", NEWER),
        ("huggingface.co/acme/tiny/", NEWER),
        ("https://hf.co/acme/tiny?library=transformers#usage", NEWER),
        ("https://huggingface.co/acme/tiny/tree/v1", SINGLE),
        ("https://huggingface.co/acme/tiny/blob/v1/model.safetensors", SINGLE),
    ],
)
def test_a_pasted_url_names_the_model_and_its_revision(hub, url, files):
    hub.publish(MODEL, NEWER)
    hub.publish(MODEL, SINGLE, branch="v1")
    assert contents(resolve(url)) == files


@pytest.mark.parametrize(
    "url",
    [
        "https://models.example/acme/tiny",
        "https://huggingface.co/datasets/acme/tiny",
        "https://huggingface.co/acme",
        "https://huggingface.co/acme/tiny/tree/main/checkpoint-500",
        "https://huggingface.co/acme/tiny/blob/main/tiny.onnx",
    ],
)
def test_the_url_of_anything_else_is_refused(hub, url):
    with pytest.raises(ModelError, match="is not the page of a model"):
        InferenceEngine(url)
    assert not hub.requests


def test_a_url_and_a_revision_must_agree(hub):
    with pytest.raises(ValueError, match="revision is 'v2', but the URL names 'v1'"):
        download("https://huggingface.co/acme/tiny/tree/v1", revision="v2")


@pytest.mark.parametrize(
    "model", [MODEL, Path("acme/absent"), "./absent", "/absent", "a/b/c", "x.safetensors", "x.gguf"]
)
def test_a_path_never_reaches_the_hub(hub, model):
    Path(MODEL).mkdir(parents=True)
    assert resolve(model) == Path(model)
    assert not hub.requests


# GGUF

Q8_PARTS = [f"Q8_0/tiny-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
GGUF_NAMES = ["tiny.Q4_K_M.gguf", "tiny-UD-Q4_K_M.gguf", "tiny-BF16.gguf", "tiny-f16.gguf"]
BESIDE_GGUF = ["mmproj-F16.gguf", "imatrix.gguf", "mtp-tiny-Q8_0.gguf", "config.json", "README.md"]


def publish_gguf(hub, names):
    hub.publish(MODEL, {name: name.encode() for name in [*names, *BESIDE_GGUF]})


@on_hub_and_mirror
@pytest.mark.parametrize(
    ("model", "names"),
    [
        ("acme/tiny:q4_k_m", ["tiny.Q4_K_M.gguf"]),
        ("acme/tiny:UD-Q4_K_M", ["tiny-UD-Q4_K_M.gguf"]),
        ("acme/tiny:tiny-BF16.gguf", ["tiny-BF16.gguf"]),
        ("hf.co/acme/tiny:F16", ["tiny-f16.gguf"]),
        ("acme/tiny:Q8_0", Q8_PARTS),
        (f"https://huggingface.co/acme/tiny/blob/main/{Q8_PARTS[1]}", Q8_PARTS),
    ],
)
def test_a_tag_fetches_one_gguf_model_and_finds_it_offline(hub, model, names):
    publish_gguf(hub, [*GGUF_NAMES, *Q8_PARTS, WEIGHTS])
    file = resolve(model)
    assert (file.read_text(), hub.downloads()) == (names[0], names)
    hub.requests.clear()
    assert resolve(model, local_files_only=True) == file
    assert not hub.requests


def test_the_only_gguf_model_needs_no_tag_and_goes_into_any_folder(hub):
    publish_gguf(hub, Q8_PARTS)
    folder = write("folder", {"config.json": b"of another model"})
    assert download(MODEL, to=folder) == folder / Q8_PARTS[0]
    assert hub.downloads() == Q8_PARTS
    (folder / Q8_PARTS[1]).write_text("changed")
    with pytest.raises(ModelError, match=r"00002\.gguf is not a file of acme/tiny"):
        download(MODEL, to=folder)


def test_safetensors_come_before_gguf_without_a_tag(hub):
    hub.publish(MODEL, {**SINGLE, "tiny-Q4_0.gguf": b"x"})
    assert contents(download(MODEL)) == SINGLE


@pytest.mark.parametrize(
    ("names", "model", "message"),
    [
        (GGUF_NAMES[2:], MODEL, r"several GGUF.* They are tiny-BF16\.gguf, tiny-f16\.gguf$"),
        (GGUF_NAMES[:1], "acme/tiny:Q4_K", r"no GGUF model Q4_K; it has tiny\.Q4_K_M\.gguf$"),
        ([WEIGHTS], "acme/tiny:F16", "no GGUF model F16; give its id without a tag"),
        (Q8_PARTS[:1], MODEL, "has no Q8_0/tiny-Q8_0-00002-of-00002"),
    ],
)
def test_a_gguf_model_that_is_not_clear_or_not_whole_is_not_fetched(hub, names, model, message):
    publish_gguf(hub, names)
    with pytest.raises(ModelError, match=message):
        download(model)
    assert not hub.downloads()


def test_a_cached_gguf_model_outlasts_the_hub_and_a_later_commit(hub):
    publish_gguf(hub, GGUF_NAMES[:1])
    file = download("acme/tiny:Q4_K_M")
    publish_gguf(hub, GGUF_NAMES)
    download("acme/tiny:F16")
    hub.failure = no_network
    with pytest.warns(RuntimeWarning, match="using the cached commit"):
        assert download("acme/tiny:Q4_K_M") == file
    with pytest.raises(ModelError, match="run `warpfuse download acme/tiny:BF16`"):
        download("acme/tiny:BF16", local_files_only=True)


# Refusals before the weights

FP4 = b'{"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4_AWQ"}}'


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (with_config(SINGLE, model_type="qwen2_moe"), "qwen2_moe"),
        (with_config(SINGLE, model_type="qwen3_moe", num_experts=1024), "at most 512"),
        (with_config(SINGLE, quantization_config={"bits": 4}), "quantization_config"),
        (with_config(SINGLE, quantization_config={"quant_method": "gptq", "bits": 3}), "bits"),
        ({**SINGLE, "quantize_config.json": b'{"bits": 3}'}, '"bits" is 3'),
        ({**SINGLE, "hf_quant_config.json": FP4}, "hf_quant_config.json"),
        ({**SINGLE, "adapter_config.json": b"{}"}, "adapter_config.json"),
        (ADAPTER | {"adapter_config.json": b'{"peft_type": "IA3"}'}, "only LORA"),
        (without(ADAPTER, "adapter_model.safetensors") | {"adapter_model.bin": b"x"}, "pickled"),
        ({**SMALL_FILES, "pytorch_model.bin": b"x"}, "only pickled PyTorch weights.*safetensors"),
        ({WEIGHTS: b"x"}, "has no config.json"),
        ({**SMALL_FILES, "other.safetensors": b"x"}, "has no model.safetensors"),
        (with_config(SINGLE, transformers_weights="x.safetensors"), "has no x.safetensors"),
        (with_config(SINGLE, transformers_weights="x.bin"), "transformers_weights"),
        ({**SHARDED, INDEX: b'{"weight_map": '}, "index.json is not"),
        ({**SHARDED, INDEX: b'{"weight_map": [1]}'}, "index.json does not list the shards"),
        ({**SHARDED, INDEX: b'{"weight_map": {"a": "../../x"}}'}, "has no ../../x"),
    ],
)
def test_a_model_that_cannot_run_is_refused_before_its_weights_are_fetched(hub, files, message):
    hub.publish(MODEL, files)
    with pytest.raises(ModelError, match=message):
        download(MODEL, to="folder")
    assert not [name for name in hub.downloads() if name.endswith((".safetensors", ".bin"))]
    assert not Path("folder").exists()


def test_auto_gptqs_settings_are_fetched(hub):
    hub.publish(MODEL, files := {**SINGLE, "quantize_config.json": b'{"bits": 4}'})
    assert contents(download(MODEL, to="folder")) == files


# The cache


@on_hub_and_mirror
@pytest.mark.parametrize("name", SHARDED)
def test_the_last_complete_commit_loads_whichever_file_of_the_next_fails(hub, name):
    commit = hub.publish(MODEL, SHARDED)
    folder = download(MODEL)
    hub.publish(MODEL, NEWER)
    for hub.failure in failures_at(name):
        with pytest.warns(RuntimeWarning, match=f"using the cached commit {commit[:7]}, because"):
            assert download(MODEL) == folder
        assert contents(offline()) == SHARDED
        # Other programs find it too.
        assert Path(huggingface_hub.try_to_load_from_cache(MODEL, INDEX)).parent == folder

    hub.failure = None
    assert contents(download(MODEL)) == contents(offline()) == NEWER


@on_hub_and_mirror
@pytest.mark.parametrize("name", SHARDED)
def test_a_first_download_that_fails_is_no_model_until_it_is_resumed(hub, name):
    commit = hub.publish(MODEL, SHARDED)
    hub.failure = failing(name, HANG_UP)
    with pytest.raises(ModelError, match=f"cannot download {MODEL}"):
        download(MODEL)
    for revision in (None, commit):
        with pytest.raises(ModelError, match=f"not all of it; run `warpfuse download {MODEL}`"):
            offline(revision=revision)

    hub.failure = None
    assert contents(download(MODEL)) == SHARDED
    assert [each for each in hub.downloads() if each != name] == sorted(without(SHARDED, name))


def test_the_last_complete_commit_loads_after_another_program_moves_the_branch(hub):
    commit = hub.publish(MODEL, SHARDED)
    hub.publish(MODEL, SINGLE, branch="experiment")
    folder = download(MODEL)
    download(MODEL, revision="experiment")
    newer = hub.publish(MODEL, NEWER)
    huggingface_hub.hf_hub_download(MODEL, "config.json")
    with pytest.warns(RuntimeWarning, match=f"using the older commit {commit[:7]}"):
        assert offline() == folder
    with pytest.raises(ModelError, match="not all of it"):
        offline(revision=newer)


def test_a_partial_revision_is_not_replaced_by_another_commit(hub):
    download(MODEL, revision=hub.publish(MODEL, SHARDED))
    hub.publish(MODEL, NEWER, branch="tuned")
    huggingface_hub.hf_hub_download(MODEL, "config.json", revision="tuned")
    with pytest.raises(ModelError, match="not all of it"):
        offline(revision="tuned")


def test_filling_a_folder_does_not_lose_the_cached_model(hub):
    hub.publish(MODEL, SHARDED)
    folder = download(MODEL)
    hub.publish(MODEL, NEWER)
    assert contents(download(MODEL, to="folder")) == NEWER
    assert offline() == folder


@pytest.mark.parametrize(
    ("failure", "reason"),
    [
        (no_network, "cannot download"),
        (login_page, "a web page answered"),
        (lambda _: Reply(503), "HTTP 503"),
        (lambda _: Reply(429), "HTTP 429"),
        (lambda _: Reply(401, headers={"X-Error-Code": "RepoNotFound"}), "nor a model on"),
        (lambda _: Reply(404, headers={"X-Error-Code": "RevisionNotFound"}), "has no revision"),
        (lambda each: each.file and Reply(403, headers={"X-Error-Code": "GatedRepo"}), "is gated"),
    ],
)
def test_a_cached_model_outlives_the_hub_and_says_so(hub, failure, reason):
    hub.publish(MODEL, SHARDED)
    folder = download(MODEL)
    hub.failure = failure
    with pytest.warns(RuntimeWarning, match=f"using the cached commit .*{reason}"):
        assert download(MODEL) == folder
    with pytest.warns(RuntimeWarning, match=reason):
        assert contents(download(MODEL, to="copy")) == SHARDED


def test_offline_mode_uses_the_cache_or_names_itself(hub, monkeypatch):
    hub.publish(MODEL, SINGLE)
    folder = download(MODEL)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert download(MODEL) == folder
    with pytest.raises(ModelError, match="unset HF_HUB_OFFLINE"):
        download("acme/other")


@pytest.mark.parametrize("name", sorted(SHARDED.keys() - {"LICENSE.txt", "added_tokens.json"}))
def test_a_snapshot_that_lacks_a_file_is_not_complete(hub, name):
    hub.publish(MODEL, SHARDED)
    (download(MODEL) / name).unlink()
    with pytest.raises(ModelError, match="not all of it"):
        offline()
    assert contents(download(MODEL)) == SHARDED


@pytest.mark.parametrize("fetch", [download, huggingface_hub.snapshot_download])
def test_a_commit_that_has_few_files_is_complete_with_them(hub, fetch):
    hub.publish(MODEL, files := {name: SINGLE[name] for name in ("config.json", WEIGHTS)})
    fetch(MODEL)
    assert contents(offline()) == files


def test_a_part_that_another_program_fetched_is_not_complete(hub):
    hub.publish(MODEL, SINGLE)
    huggingface_hub.snapshot_download(MODEL, ignore_patterns="generation_config.json")
    with pytest.raises(ModelError, match="not all of it"):
        offline()


def test_a_file_whose_absence_a_mirror_cannot_confirm_is_named(hub):
    hub.is_mirror = True
    hub.publish(MODEL, without(SINGLE, "generation_config.json"))
    folder = download(MODEL)
    with pytest.warns(RuntimeWarning, match=r"has no generation_config\.json"):
        assert offline() == folder


@pytest.mark.parametrize("to", [None, "folder"])
def test_cached_weights_that_were_cut_off_are_fetched_again(hub, to):
    hub.publish(MODEL, SHARDED)
    (download(MODEL) / "part-2.safetensors").write_bytes(b"sec")
    assert contents(download(MODEL, to=to)) == SHARDED


def test_a_read_only_cache_serves_what_it_has(hub):
    hub.publish(MODEL, SHARDED)
    hub.publish("acme/other", SINGLE)
    folder = download(MODEL)
    with read_only(Path("cache")) as as_user:
        assert as_user(download, MODEL) == folder
        hub.publish(MODEL, SINGLE)
        with pytest.warns(RuntimeWarning, match="using the cached commit .* cannot save"):
            assert as_user(download, MODEL) == folder
        with pytest.raises(ModelError, match=r"cannot save acme/other .*Permission.*HF_HOME"):
            as_user(download, "acme/other")


# A folder of the user's


def assert_refused_and_untouched(folder, name, **options):
    before = contents(folder)
    with pytest.raises(ModelError, match=re.escape(f"{folder / name} is not a file of {MODEL}")):
        download(MODEL, to=folder, **options)
    assert contents(folder) == before


@on_hub_and_mirror
@pytest.mark.parametrize("name", SHARDED)
def test_a_file_that_differs_is_refused_before_anything_is_written(hub, name):
    hub.publish(MODEL, SHARDED)
    folder = write("folder", {name: SHARDED[name].swapcase()})
    assert_refused_and_untouched(folder, name)
    assert not SHARDS.keys() & hub.downloads()

    download(MODEL)
    assert_refused_and_untouched(folder, name, local_files_only=True)


@pytest.mark.parametrize("name", SHARDED)
def test_a_file_that_was_edited_after_its_download_is_not_passed_off(hub, name):
    hub.publish(MODEL, SHARDED)
    folder = download(MODEL, to="folder")
    before = (folder / name).stat()
    write(folder, {name: SHARDED[name].swapcase()})
    os.utime(folder / name, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_refused_and_untouched(folder, name)
    assert_refused_and_untouched(folder, name, local_files_only=True)
    hub.failure = no_network
    assert_refused_and_untouched(folder, name)


def test_a_fine_tune_from_the_hub_is_not_passed_off(hub):
    hub.publish(MODEL, SINGLE)
    hub.publish("acme/tuned", {**SINGLE, WEIGHTS: b"tuned weights"})
    download(MODEL, to="original")
    folder = download("acme/tuned", to="folder")
    for local_files_only in (False, True):
        assert_refused_and_untouched(folder, WEIGHTS, local_files_only=local_files_only)


@pytest.mark.parametrize("name", [WEIGHTS, "adapter_config.json", "special_tokens_map.json"])
def test_a_file_that_would_be_loaded_with_the_model_is_refused(hub, name):
    hub.publish(MODEL, SHARDED)
    folder = write(download(MODEL, to="folder"), {name: b"{}"})
    for local_files_only in (False, True):
        assert_refused_and_untouched(folder, name, local_files_only=local_files_only)


def test_a_folder_is_not_updated_to_a_newer_commit(hub):
    hub.publish(MODEL, SINGLE)
    folder = download(MODEL, to="folder")
    hub.publish(MODEL, {**SINGLE, WEIGHTS: b"more weights than before"})
    assert_refused_and_untouched(folder, WEIGHTS)
    assert contents(offline(to=folder)) == SINGLE


def test_a_folder_follows_a_commit_that_changes_none_of_its_files(hub):
    hub.publish(MODEL, SINGLE)
    folder = download(MODEL, to="folder")
    hub.publish(MODEL, SINGLE | CLUTTER)
    assert download(MODEL, to=folder) == offline(to=folder) == folder
    assert hub.downloads().count(WEIGHTS) == 1


def test_files_are_compared_also_where_etags_are_not_their_sha256(hub):
    hub.etag_of = lambda _, content: hashlib.md5(content).hexdigest()
    hub.publish(MODEL, SINGLE)
    assert_refused_and_untouched(write("tuned", {WEIGHTS: b"ALL the weights"}), WEIGHTS)
    assert contents(download(MODEL, to=write("same", SINGLE))) == SINGLE


@pytest.mark.parametrize("name", SHARDED)
def test_a_failure_at_any_file_changes_nothing_of_the_users(hub, name):
    own = {
        "notes.txt": b"mine",
        "LICENSE": b"my terms",
        "tokenizer.json": SHARDED["tokenizer.json"],
    }
    hub.publish(MODEL, SHARDED)
    folder = write("folder", own)
    for hub.failure in failures_at(name):
        with pytest.raises(ModelError, match=MODEL):
            download(MODEL, to=folder)
        assert own.items() <= contents(folder).items() < (own | SHARDED).items()
        with pytest.raises(ModelError, match="not all of it"):
            offline(to=folder)

    hub.failure = None
    assert contents(download(MODEL, to=folder)) == own | SHARDED


def test_a_copy_from_the_cache_is_independent_of_it(hub):
    hub.publish(MODEL, SINGLE)
    snapshot = download(MODEL)
    for local_files_only in (False, True):
        folder = download(MODEL, to="folder", local_files_only=local_files_only)
        write(folder, dict.fromkeys(SINGLE, b"edited"))
        shutil.rmtree(folder)
    assert contents(snapshot) == SINGLE
    assert hub.downloads() == sorted(SINGLE)


# Messages


@pytest.mark.parametrize(
    ("model", "revision", "failure", "message"),
    [
        ("acme/tinny", None, None, "acme/tinny is neither a local path nor a model.*spelling"),
        ("acme/a--b", None, None, "acme/a--b is neither a local path nor a model"),
        ("acme/gated", None, None, "acme/gated is gated; accept its terms.*HF_TOKEN"),
        (MODEL, "v9", None, "acme/tiny has no revision 'v9'"),
        (MODEL, None, no_network, r"cannot download acme/tiny \(Server disconnected.*network"),
        (MODEL, None, lambda _: Reply(503), "HTTP 503 for acme/tiny; try again"),
        (MODEL, None, login_page, "a web page answered.*; sign in to the network"),
        (MODEL, None, failing(WEIGHTS, Reply(403), ["HEAD"]), "HTTP 403 .*; check .* access"),
        (MODEL, None, failing(WEIGHTS, Reply(200, b"all")), "size 15 but has size 3.*; check"),
    ],
)
def test_a_failed_download_gets_one_sentence(hub, capsys, model, revision, failure, message):
    hub.publish(MODEL, SINGLE)
    hub.publish("acme/gated", SINGLE)
    hub.gated.add("acme/gated")
    hub.failure = failure
    with pytest.raises(ModelError, match=message) as caught:
        InferenceEngine(model, revision=revision)
    assert "\n" not in str(caught.value)

    flags = [] if revision is None else ["--revision", revision]
    assert cli.main(["download", model, *flags]) == 1
    assert capsys.readouterr().err.endswith(f"warpfuse: {caught.value}\n")


@pytest.mark.parametrize("to", [None, "folder"])
def test_weights_that_do_not_fit_leave_no_model(hub, to):
    files = {**SINGLE, WEIGHTS: bytes(2_000_000)}
    hub.publish(MODEL, files)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        with pytest.raises(ModelError, match=r"cannot save acme/tiny .*too large\); make room"):
            download(MODEL, to=to)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(Path().rglob(WEIGHTS))
    assert contents(download(MODEL, to=to)) == files


def test_the_download_command_prints_the_folder_or_one_error(hub, capsys):
    hub.publish(MODEL, SINGLE)
    assert cli.main(["download", MODEL, "--to", "here"]) == 0
    assert capsys.readouterr().out == "here\n"
    assert contents("here") == SINGLE

    assert cli.main(["download", "acme/tinny"]) == 1
    output, errors = capsys.readouterr()
    assert output == ""
    assert re.fullmatch("warpfuse: acme/tinny is neither .*\n", errors)
