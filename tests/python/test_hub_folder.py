"""Downloading into a folder of the user's, whose files never change."""

import hashlib
import os
import re
import shutil

import pytest

from hub_models import (
    CLUTTER,
    MODEL,
    SHARDED,
    SHARDS,
    SINGLE,
    WEIGHTS,
    contents,
    failures_at,
    no_network,
    offline,
    on_hub_and_mirror,
    write,
)
from warpfuse import ModelError, download

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def assert_refused_and_untouched(folder, name, **options):
    before = contents(folder)
    with pytest.raises(ModelError, match=re.escape(f"{folder / name} is not a file of {MODEL}")):
        download(MODEL, to=folder, **options)
    assert contents(folder) == before


def test_an_empty_name_does_not_mean_the_current_folder(hub):
    hub.publish(MODEL, SINGLE)
    with pytest.raises(ValueError, match="to must be a path, not ''"):
        download(MODEL, to="")
    assert not contents(".")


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
