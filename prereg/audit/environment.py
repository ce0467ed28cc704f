"""What an attempt's start files claim about the machine that ran it."""

from ledgers.attempts import Attempt
from ledgers.canonical_json import decode_json
from prereg.study.history import History
lazy from harness.models.loading import describe_environment
lazy from harness.runner.engine_build import describe_engine_build


def is_same_environment(history: History, attempt: Attempt) -> bool:
    """Return whether every start of `attempt` names this machine's device and libraries."""
    return _match_start_files(history, attempt, describe_environment())


def is_same_build(history: History, attempt: Attempt) -> bool:
    """Return whether the engine should reproduce the readings of `attempt` here, bit for bit."""
    return _match_start_files(history, attempt, describe_environment() | describe_engine_build())


def has_float32_residual(history: History, attempt: Attempt) -> bool:
    """Return whether `attempt` kept its residual stream and logits in float32 throughout."""
    return all(
        facts.get("engine") == "shared-prefix" and facts.keys() >= describe_engine_build().keys()
        for facts in _read_start_files(history, attempt)
    )


def _match_start_files(history: History, attempt: Attempt, expected: dict[str, str]) -> bool:
    starts = _read_start_files(history, attempt)
    return bool(starts) and all(expected.items() <= facts.items() for facts in starts)


def _read_start_files(history: History, attempt: Attempt) -> list[dict[str, str]]:
    paths = (path for path in attempt.files if path.startswith(f"{attempt.directory}/start-"))
    return [decode_json(history.record.read(path), dict[str, str], path) for path in paths]
