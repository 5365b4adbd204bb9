"""Choosing and downloading one of a repository's GGUF models."""

import pytest

from hub_models import MODEL, SINGLE, WEIGHTS, contents, no_network, on_hub_and_mirror, write
from warpfuse import ModelError, download
from warpfuse.hub import resolve

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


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
