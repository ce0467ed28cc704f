"""What a lock holds of a model, and downloads from a stand-in for the hub."""

import shutil
from dataclasses import replace

import pytest
from huggingface_hub.utils import filter_repo_objects

import prereg
from ledgers.canonical_json import hash_file
from prereg.plan import weights as weights_module
from prereg.plan.weights import download, hash_model_files, hash_weights, matches_hashes
from prereg.study.locks import Weights
from tests.support.checkpoints import move_weights_to_shard

LOCAL, HUB = Weights("model", False, None, None), Weights("org/model", True, None, None)


@pytest.fixture
def directory(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def hash_as_format_1(directory):
    return replace(LOCAL, files={path.name: hash_file(path) for path in directory.iterdir()})


@pytest.mark.parametrize("lock_format", [1, 2])
@pytest.mark.parametrize(
    ("name", "content", "matches"),
    [
        ("trainer_state.json", "{}", True),
        ("trainer_state.json", None, True),
        ("notes.txt", "new", True),
        ("generation_config.json", None, False),
        ("tokenizer.json", "{}", False),
        ("chat_template.jinja", "new", False),
        ("model.safetensors", "other", False),
        ("model.safetensors", None, False),
    ],
)
def test_only_files_that_change_an_output_must_match(
    directory, lock_format, name, content, matches
):
    (directory / "trainer_state.json").write_text('{"epoch": 1}')
    locked = hash_as_format_1(directory) if lock_format == 1 else hash_weights(LOCAL, directory)[0]
    if content is None:
        (directory / name).unlink()
    else:
        (directory / name).write_text(content)
    assert matches_hashes(locked, hash_model_files(directory)) == matches


def test_a_template_added_in_a_subdirectory_does_not_match(directory):
    locked, _ = hash_weights(LOCAL, directory)
    (directory / "additional_chat_templates").mkdir()
    (directory / "additional_chat_templates/default.jinja").write_text("Be brief.")
    assert hash_weights(locked, directory)[0].files != locked.files


def test_a_download_fetches_exactly_the_files_that_a_local_copy_locks(
    directory, tmp_path, monkeypatch
):
    move_weights_to_shard(directory, "shards/part[1].safetensors")
    expected = hash_model_files(directory)
    (directory / "original").mkdir()
    for name in ("consolidated.safetensors", "original/tokenizer.model", "results.json"):
        (directory / name).touch()
    snapshot = tmp_path / "snapshots" / ("a" * 40)

    def copy_snapshot(name, allow_patterns, ignore_patterns, **options):
        names = [p.relative_to(directory).as_posix() for p in directory.rglob("*") if p.is_file()]
        patterns = {"allow_patterns": allow_patterns, "ignore_patterns": ignore_patterns}
        for name in filter_repo_objects(names, **patterns):
            (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(directory / name, snapshot / name)
        return snapshot

    monkeypatch.setattr(weights_module, "snapshot_download", copy_snapshot)
    locked, _ = hash_weights(HUB, None)
    assert (locked.files, locked.commit) == (expected, snapshot.name)
    assert sum(path.is_file() for path in snapshot.rglob("*")) == len(expected)


def test_a_failed_download_gives_its_whole_reason(monkeypatch):
    def raise_gated_error(name, **options):
        message = "401 Client Error.\n\nAccess to org/model is restricted. Please log in."
        raise OSError(message) from ConnectionError("Retry after 30 seconds.")

    monkeypatch.setattr(weights_module, "snapshot_download", raise_gated_error)
    with pytest.raises(prereg.InputError, match=r"(?s)401.*Please log in.*Retry after 30"):
        download(HUB)
