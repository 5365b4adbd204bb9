"""The cache of downloads, when it is incomplete or the hub fails."""

from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants

from hub_models import (
    INDEX,
    MODEL,
    NEWER,
    SHARDED,
    SINGLE,
    WEIGHTS,
    contents,
    failing,
    failures_at,
    login_page,
    no_network,
    offline,
    on_hub_and_mirror,
    without,
)
from mock_hub import HANG_UP, Reply
from permissions import read_only
from warpfuse import ModelError, download

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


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
