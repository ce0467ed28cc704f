"""Each change to a record, and the level that catches it. docs/threat-model.md lists both."""

import json
import re
import shutil

import pytest

import prereg
from tests.support import studies
from tests.support.docs_examples import DOCS, run_command
from tests.support.forged_results import replace_device_name, shift_margins
from tests.support.forgery import Forgery

INSTANCES, TOKENS = "sweep/instances-*", "sweep/tokens-*"


def run_steering_study(directory, model, seed):
    plan = studies.write_steering_study(directory, model, 18, blocks=["late"])
    studies.write_plan(directory, plan | {"seed": seed})
    return studies.lock_and_run_study(directory)


@pytest.fixture(scope="module")
def honest(tmp_path_factory, tiny_model):
    return run_steering_study(tmp_path_factory.mktemp("honest"), tiny_model, 1)


@pytest.fixture(scope="module")
def other(tmp_path_factory, tiny_model):
    return run_steering_study(tmp_path_factory.mktemp("other"), tiny_model, 2)


@pytest.fixture
def study(honest, tmp_path):
    return shutil.copytree(honest, tmp_path / "study")


def get_failed_level(study, **options):
    """Return the first level that failed, or None if every applicable level is shown."""
    levels = prereg.verify_ledger(study, **options).levels
    applicable = ["intact", "complete", "consistent"]
    if "replay" in options:
        applicable.append("replayed")
    level = next((level for level in applicable if levels[level] != "shown"), None)
    assert level is None or levels[level] == "failed", f"{level} was not checked"
    return level


def flip_byte(path, other_file):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


CHANGES = {
    "a byte flipped": flip_byte,
    "a file cut short": lambda path, other_file: path.write_bytes(path.read_bytes()[:-1]),
    "a file deleted": lambda path, other_file: path.unlink(),
    "a file added": lambda path, other_file: shutil.copy(path, path.with_name(f"1{path.name}")),
    "a file swapped from another study": lambda path, other_file: shutil.copy(other_file, path),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_changed_file_fails_intact(study, other, change):
    files, other_files = (
        studies.read_snapshot(study / "record"),
        studies.read_snapshot(other / "record"),
    )
    for name, content in files.items():
        different_files = (
            other_file for other_file in other_files if other_files[other_file] != content
        )
        other_file = max(
            different_files,
            key=lambda other_file: sum(map(str.__eq__, other_file, name, strict=False)),
        )
        path = study / "record" / name
        CHANGES[change](path, other / "record" / other_file)
        audit = prereg.verify_ledger(study)
        assert (audit.levels["intact"], audit.exit_status) == ("failed", 1), name
        assert name.startswith("journal/") or path.name in audit.notes["intact"]
        with pytest.raises(prereg.RecordError):
            prereg.verdict(study)
        path.with_name(f"1{path.name}").unlink(missing_ok=True)
        path.write_bytes(content)
    assert get_failed_level(study) is None


@pytest.mark.parametrize(
    "command", ["prereg verdict", "verify-ledger", "prereg report", "prereg pack"]
)
def test_one_changed_byte_exits_1_and_names_the_file(study, command):
    path = next(study.glob(f"record/attempts/*/{TOKENS}"))
    flip_byte(path, None)
    status, _, message = run_command(f"{command} {study}")
    assert (status, path.name in message) == (1, True)


def replace_fit(forgery, other):
    (other_fit,) = other.glob("record/attempts/*/states/fit.safetensors")
    forgery.files[forgery.find_files("fit.safetensors")[0]] = other_fit.read_bytes()
    return forgery


def lower_threshold(lock):
    lock["gates"]["steers"]["require"] = ["ci_low > -9"]


FORGERIES = {
    "a row dropped": (
        "complete",
        lambda forgery, _: forgery.edit_tables(INSTANCES, lambda rows: rows[1:]),
    ),
    "two rows' labels exchanged": (
        "complete",
        lambda forgery, _: forgery.edit_tables(
            INSTANCES, lambda rows: rows.assign(dose=-rows.dose)
        ),
    ),
    "a measure edited": (
        "consistent",
        lambda forgery, _: forgery.edit_tables(
            INSTANCES,
            lambda rows: rows.assign(aligned_effect=rows.aligned_effect + (rows.row == 3)),
        ),
    ),
    "logits invented": (
        "replayed",
        lambda forgery, _: shift_margins(
            replace_device_name(forgery), lambda rows: 0.5 * (rows.row == 3)
        ),
    ),
    "one arm biased, inside the tolerance": (
        "replayed",
        lambda forgery, _: shift_margins(
            replace_device_name(forgery), lambda rows: 2**-12 * (rows.arm == "pc1")
        ),
    ),
    "a direction fitted on held-out items": ("replayed", replace_fit),
    "a threshold moved": ("--expect", lambda forgery, _: forgery.edit_lock(lower_threshold)),
    "an attempt removed": ("--expect", lambda forgery, _: forgery.remove_attempt(1)),
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_a_forgery_with_valid_hashes_fails_its_level(study, other, forgery):
    (level, forge), published = FORGERIES[forgery], prereg.status(study).record
    forge(Forgery(study), other).write_record()
    # Without its attempt, the record has no row to replay.
    options = {} if forgery == "an attempt removed" else {"replay": "all"}
    assert get_failed_level(study, **options) == (None if level == "--expect" else level)
    assert get_failed_level(study, expect=published) == "intact"
    if "biased" in forgery:
        assert "arm=pc1" in prereg.verify_ledger(study, replay="all").notes["replayed"]


def test_rewriting_nothing_keeps_the_digest(study):
    published = prereg.status(study)
    Forgery(study).write_record()
    assert get_failed_level(study, replay="all", expect=published.record) is None
    assert prereg.verify_ledger(study, expect=published.lock).expect.relation == "ancestor"


def test_an_edited_packed_verdict_fails_consistent(study, tmp_path):
    shutil.unpack_archive(prereg.pack(study).archive, tmp_path / "unpacked")
    assert get_failed_level(tmp_path / "unpacked") is None
    packed = tmp_path / "unpacked/verdict.json"
    verdict = json.loads(packed.read_text())
    verdict["gates"][0]["verdict"] = "pass"
    packed.write_text(json.dumps(verdict))
    assert get_failed_level(tmp_path / "unpacked") == "consistent"


def test_the_docs_table_lists_the_same_levels():
    rows = re.findall(r"^\| ([^|]+) \| `([\w-]+)`", (DOCS / "threat-model.md").read_text(), re.M)
    levels = dict.fromkeys(CHANGES, "intact") | {
        name: entry[0] for name, entry in FORGERIES.items()
    }
    assert dict(rows) == levels | {"`verdict.json` edited": "consistent"}


def test_a_sample_is_fresh_and_states_its_bound(honest):
    first, second = (prereg.verify_ledger(honest, replay=20).replay for _ in range(2))
    assert (first.sampled, first.cells_sampled, first.refits) == (20, first.cells, 1)
    assert (1 - first.detectable_share) ** 10 == pytest.approx(0.05)
    assert first.signed_errors != second.signed_errors
    assert first.top_token_agreement == 1


def test_the_verifier_may_tighten_the_tolerance_and_never_widen_it(honest):
    assert prereg.verify_ledger(honest, replay=5, tolerance=1).replay.tolerances == {
        "control": 1e-4
    }
    assert get_failed_level(honest, replay="all", tolerance=1e-12) == "replayed"


def test_replay_without_the_model_exits_2(honest, tmp_path):
    shutil.copytree(honest / "record", tmp_path / "record")
    audit = prereg.verify_ledger(tmp_path, replay=5)
    assert (audit.levels["replayed"], audit.exit_status) == ("not_checked", 2)
