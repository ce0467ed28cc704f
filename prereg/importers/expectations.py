"""Compare a log's metadata with the run's `expect`, and infer the log's levels from it."""

from collections.abc import Iterator, Mapping
from itertools import product

from harness.errors import InputError
from harness.spec.layout import Level
from prereg import readers
from prereg.analysis.columns import is_same_level
from prereg.study.command_arguments import SUBTASK
from prereg.study.locks import Expectation, Run

MODEL = "model"

type Levels = dict[str, Level]


def resolve_levels(run: Run, rows: readers.RowSource, explicit_levels: Levels) -> Levels:
    """Return the levels that all of `rows` have, once its metadata matches the plan.

    They are `explicit_levels`, and those of factors that are no column of `rows`: the only level,
    the one that `expect` identifies, or the one that equals the metadata of the factor's name.

    Raises:
        InputError: The metadata contradicts `expect` or a level, or a level cannot be determined.
    """
    factors, metadata = run.stages[0].grid.factors, rows.metadata.to_dict()
    levels = dict(explicit_levels)
    expected_factors = {name for entry in run.expect for name in entry.where if name in factors}
    for name in factors.keys() - levels.keys() - set(rows.columns):
        matches = _match_metadata(factors[name], metadata.get(name))
        if len(factors[name]) == 1:
            levels[name] = factors[name][0]
        elif len(matches) == 1:
            levels[name] = matches[0]
        elif name not in expected_factors or not metadata:
            raise InputError(
                f"{rows.create_missing_column_error(name)} If all of its rows have one level, put "
                f"a word such as {name}={factors[name][0]} before the file."
            )
    if unresolved := sorted(expected_factors - levels.keys() - set(rows.columns)):
        levels = _identify_levels(run, rows, levels, unresolved)
    for column_levels in _iter_column_levels(run, rows, sorted(expected_factors - levels.keys())):
        if mismatch := _find_mismatch(run, rows, levels | column_levels):
            raise InputError(
                f"{rows.name} does not match `expect`: {mismatch}. Import the log of the locked "
                "evaluation, as its tool wrote it."
            )
    _check_model_level(run, rows, levels)
    return levels


def format_levels(levels: Mapping[str, Level]) -> str:
    """Return `levels` as the words that `prereg import` takes, such as `model=a seed=1`."""
    return " ".join(f"{name}={level}" for name, level in levels.items())


def _match_metadata(levels: tuple[Level, ...], value: Level | None) -> list[Level]:
    return [
        level
        for level in levels
        if value is not None and is_same_level(readers.strip_local_path(str(level)), value)
    ]


def _identify_levels(run: Run, rows: readers.RowSource, levels: Levels, names: list[str]) -> Levels:
    """Add the one combination of levels of `names` that `expect` both names and accepts."""
    factors, candidates, mismatches = run.stages[0].grid.factors, [], []
    for combination in product(*(factors[name] for name in names)):
        candidate = levels | dict(zip(names, combination, strict=True))
        named = {name for entry in _select_entries(run, rows, candidate) for name in entry.where}
        if mismatch := _find_mismatch(run, rows, candidate):
            mismatches.append(mismatch)
        elif named.issuperset(names):
            candidates.append(candidate)
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        raise InputError(
            f"{rows.name} matches `expect` as both {format_levels(candidates[0])} and "
            f"{format_levels(candidates[1])}. Put such a word before the file."
        )
    raise InputError(
        f"{rows.name} matches no level in `expect`: "
        f"{'; '.join(list(dict.fromkeys(mismatches))[:5]) or 'no entry applies to it'}. "
        "Import the log of the locked evaluation. For a level that has no entry, put a word such "
        f"as {names[0]}=LEVEL before the file."
    )


def _iter_column_levels(run: Run, rows: readers.RowSource, names: list[str]) -> Iterator[Levels]:
    """Yield each combination of levels that `rows` has in the columns `names`."""
    if not names:
        yield {}
        return
    factors = run.stages[0].grid.factors
    combinations: set[tuple[int, ...]] = set()
    for batch in rows.iter_batches(names):
        codes = (batch.get_codes(name, factors[name]).tolist() for name in names)
        combinations.update(zip(*codes, strict=True))
    for indices in sorted(combinations):
        pairs = zip(names, indices, strict=True)
        yield {name: factors[name][index] for name, index in pairs if index >= 0}


def _select_entries(run: Run, rows: readers.RowSource, levels: Levels) -> Iterator[Expectation]:
    """Yield the entries that apply. A file that names no subtask may hold any of them."""
    known = {SUBTASK: rows.metadata.task, **levels}
    for entry in run.expect:
        if all(known.get(name) in (level, None) for name, level in entry.where.items()) and (
            entry.where.keys() <= known.keys()
        ):
            yield entry


def _find_mismatch(run: Run, rows: readers.RowSource, levels: Levels) -> str | None:
    metadata = rows.metadata.to_dict()
    for entry in _select_entries(run, rows, levels):
        for key, expected in entry.metadata.items():
            if metadata.get(key) != expected:
                actual = f"has {key} {metadata[key]!r}" if key in metadata else f"states no {key}"
                scope = f" for {format_levels(entry.where)}" if entry.where else ""
                return f"it {actual}, expected {expected!r}{scope}"
    return None


def _check_model_level(run: Run, rows: readers.RowSource, levels: Levels) -> None:
    """Refuse swapped logs where the levels are model names, even without `expect`."""
    matches = _match_metadata(run.stages[0].grid.factors.get(MODEL, ()), rows.metadata.model)
    is_expected = any(MODEL in entry.metadata for entry in _select_entries(run, rows, levels))
    if matches and not is_expected and levels.get(MODEL, matches[0]) not in matches:
        raise InputError(
            f'{rows.name} is a log of the model "{rows.metadata.model}", and was given as '
            f"{MODEL}={levels[MODEL]}. Give it as {MODEL}={matches[0]}."
        )
