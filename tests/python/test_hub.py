"""Downloading, through the real huggingface_hub client and a hub on loopback."""

import json
import re
import resource
import warnings
from pathlib import Path

import pytest
import safetensors.numpy
from huggingface_hub import constants

from hub_models import (
    ADAPTER,
    CLUTTER,
    INDEX,
    MODEL,
    NEWER,
    SHARD_LIST,
    SHARDED,
    SHARDS,
    SINGLE,
    SMALL_FILES,
    WEIGHTS,
    contents,
    failing,
    login_page,
    no_network,
    offline,
    on_hub_and_mirror,
    with_config,
    without,
)
from mock_hub import Reply
from processes import run_python
from warpfuse import InferenceEngine, ModelError, cli, download
from warpfuse.hub import resolve

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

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
        "model.vision_adapter.fc1.weight": "vision.safetensors",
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


def test_a_model_loads_by_its_url_in_a_process_of_its_own(hub, tiny_llama_folder):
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
