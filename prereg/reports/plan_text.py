"""The locked plan as prose, for a registry or an appendix."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from prereg.analysis.samples import list_random_factors
from prereg.study.history import LockVersion
from prereg.study.locks import (
    Cell,
    Derivation,
    Family,
    Gate,
    RowSource,
    Run,
    Selection,
    Selector,
    ValueFilter,
)

_CORRECTIONS = {"holm": "Holm's", "bonferroni": "Bonferroni's", "none": "no"}
_SIDES = {"two-sided": "two-sided", "greater": "one-sided (greater)", "less": "one-sided (less)"}
_CHANCE_LEVELS = {
    "average_precision": "the share of positives",
    "tpr_at_fpr": "the false-positive rate",
}


@dataclass(frozen=True)
class Section:
    title: str
    paragraphs: list[str]


def describe_plan(version: LockVersion) -> list[Section]:
    """Return an opening section for `version`, and one for each run, family and gate."""
    lock, order = version.lock, version.order
    opening = (
        f"This plan was locked on {version.entry.time:%Y-%m-%d}, with the SHA-256 digest "
        f"{version.digest}. Its random seed is {lock.seed}."
    )
    if lock.previous:
        opening += f" It amends the lock {lock.previous}. The reason: {version.entry.event.reason}"
    families = [
        Section(f"Family {name}", list(_describe_family(lock.families[name], cells)))
        for name, cells in order.families
    ]
    return [
        Section(lock.title or "Preregistration", [*filter(None, [lock.description]), opening]),
        *(Section(f"Run {name}", list(_describe_run(lock.runs[name]))) for name in order.runs),
        *families,
        *(Section(f"Gate {name}", [_describe_gate(lock.gates[name])]) for name in order.gates),
    ]


def _describe_run(run: Run) -> Iterator[str]:
    items = run.items
    clusters = (
        f"clustered by {_join_names(items.cluster)}" if items.cluster else "each its own cluster"
    )
    yield f"The items are those of {items.name} (SHA-256 {items.sha256[:16]}), {clusters}."
    if run.set_aside:
        yield f"{len(run.set_aside):,} items are set aside for pilots."
    if run.fit_items:
        yield f"{len(run.fit_items):,} items are used only for fitting, and are never tested."
    if run.imported:
        stage = run.stages[0]
        factors = f" under every combination of {_format_selection(stage.grid.factors)}"
        yield f"Another tool gives each item's {_join_names(stage.measures)}" + (
            f"{factors}." if stage.grid.factors else "."
        )
        yield from _describe_binding(run)
    else:
        models = [f"{model.weights.name} ({model.dtype})" for model in run.models.values()]
        adapters = _format_list(", with the adapters {}", [*run.adapters])
        settings = (f"{k}: {json.dumps(v, ensure_ascii=False)}" for k, v in run.settings.items())
        yield f"The task {run.task} reads {_join_names(models)}{adapters}."
        yield f"Its settings are {'; '.join(settings) or 'none'}."
    for name, parts in run.stacks.items():
        yield f"{name} is the sum of the z-scores of {_join_names(parts)}."
    for name, derivation in run.derived.items():
        yield f"{name} is {_describe_derivation(derivation)}."
    for name, (low, high) in run.ranges.items():
        bounds = {"at least": low, "at most": high}
        limits = [f"{words} {bound:g}" for words, bound in bounds.items() if bound is not None]
        yield f"{name} is {_join_names(limits) or 'unbounded'}."
    for name, labelled in run.labelled.items():
        yield f"{name} is labelled in {len(labelled):,} random clusters: {_join_names(labelled)}."
    if rule := run.stop_if:
        groups = _format_list(" for any {}", rule.for_each)
        mean = f"the mean of {rule.measure}{_format_where(rule.where)}"
        yield f"The run stops if {mean} exceeds {rule.above:g}{groups}."


def _describe_derivation(derivation: Derivation) -> str:
    measure, over, count = derivation.measure, derivation.over, derivation.count
    match derivation.operation:
        case "log":
            return f"the natural logarithm of {measure}"
        case "map":
            pairs = [f"{label} as {value:g}" for label, value in derivation.values.items()]
            return f"{measure}, with {_join_names(pairs)}"
        case "pass_at":
            return f"pass@{count} of {measure}, over {over}"
        case "at_least":
            return f"1 where {measure} is 1 for at least {count} levels of {over}, and otherwise 0"
        case reduction:
            return f"the {reduction} of {measure} over {over}"


def _describe_binding(run: Run) -> Iterator[str]:
    """Yield the sentences on the command, `expect` and `subtasks` of the imported `run`."""
    if command := run.command:
        repeats = _format_list(" once for each {}", command.for_each)
        yield f"prereg starts this command{repeats}: {shlex.join(command.arguments)}"
        if command.files:
            yield f"The lock has the SHA-256 of {_join_names([f.name for f in command.files])}."
    for entry in run.expect:
        scope = f" with {_format_selection({**entry.where})}" if entry.where else ""
        yield f"Every log{scope} must state {_format_selection({**entry.metadata})}."
    for name, options in run.subtasks.items():
        for measure, column in options.columns.items():
            yield f"In the task {name}, {measure} is the metric {column}."
        if options.filter:
            yield f"In the task {name}, only the filter {options.filter} counts."


def _describe_family(family: Family, order: Sequence[int]) -> Iterator[str]:
    correction = _CORRECTIONS.get(family.correction, "the Benjamini-Hochberg")
    within = _format_list(" within each {}", family.correct_within)
    cell_count = "1 cell" if len(order) == 1 else f"{len(order):,} cells"
    yield (
        f"It has {cell_count}, with {correction} correction{within}."
        f" Intervals are at {100 * (1 - family.alpha):g}%, from {family.resamples:,} resamples."
    )
    for _, cells in groupby((family.cells[index] for index in order), lambda cell: cell.test):
        yield _describe_test(list(cells))


def _describe_test(cells: Sequence[Cell]) -> str:
    cell = cells[0]
    levels = {key: tuple(dict.fromkeys(c.at[key] for c in cells)) for key in cell.at}
    terms = [
        f"{_format_weight(term.weight, index)}{_format_source(term.source)}"
        + (
            f" {'over' if cell.statistic == 'ratio' else 'against'} {_format_source(term.over)}"
            if term.over
            else ""
        )
        for index, term in enumerate(cell.terms)
    ]
    details = {
        "labelled by": [cell.label] if cell.label else [],
        "with": [f"{name} {value}" for name, value in cell.parameters.items()],
        "corrected by the reference labels": [cell.reference.measure] if cell.reference else [],
        "predicted from": cell.predictors,
        "beyond": cell.baseline,
        "leaving out one level at a time of": [cell.folds_by] if cell.folds_by else [],
        "fitted where": [_format_selection(cell.fit_where)] if cell.fit_where else [],
        "averaged within each item over": cell.average_over,
        "computed for each level of": [*cell.statistic_per],
        "treating as a random sample the levels of": list_random_factors(cell),
    }
    missing = {"error": "is an error", "drop": "is dropped"}.get(
        str(cell.missing), f"counts as {cell.missing}"
    )
    subject = (
        f"has a cell for each of {_format_selection(levels)}. The first " if len(cells) > 1 else ""
    )
    return (
        f"The test {cell.test} {subject}"
        f"estimates the {cell.statistic.replace('_', ' ')} of{''.join(terms)}"
        + "".join(_format_list(f", {words} {{}}", names) for words, names in details.items())
        + f". It resamples by {_join_names(cell.cluster)}, and the interval is {cell.interval}. "
        f"{_describe_hypothesis(cell)} A missing value {missing}."
    )


def _describe_hypothesis(cell: Cell) -> str:
    if cell.method == "none":
        return "It has no p-value."
    null = f"{cell.null_value:g}"
    if len(cell.terms) == 1 and not cell.null_value:
        null = _CHANCE_LEVELS.get(cell.statistic, null)
    if margin := cell.equivalence_margin:
        return f"Two one-sided tests claim that it is within {margin:g} of {null}."
    return f"The {cell.method} test is {_SIDES[cell.alternative]}, against {null}."


def _describe_gate(gate: Gate) -> str:
    tests = _format_list(" in the tests {}", gate.tests or ())
    sentences = [
        f"It passes if every cell of {_join_names(gate.families)}{tests}"
        f"{_format_where(gate.where)} has {_join_names(gate.require)}.",
        "A difference of either sign supports its claim." if gate.either_direction else "",
        _format_list("It is decided for each {}.", gate.for_each),
        _format_list("A miss is inconclusive if {}.", gate.inconclusive_if),
        _format_list("It is inconclusive without a pass of {}.", gate.needs),
    ]
    return " ".join(filter(None, sentences))


def _format_weight(weight: float, index: int) -> str:
    sign = " minus" if weight < 0 else " plus" if index else ""
    return f"{sign} " if abs(weight) == 1 else f"{sign} {abs(weight):g} times "


def _format_source(source: RowSource) -> str:
    against = f" against {source.against}" if source.against else ""
    return f"{source.measure}{against} in {_join_names(source.runs)}{_format_where(source.where)}"


def _format_where(where: Selection) -> str:
    return f" where {_format_selection(where)}" if where else ""


def _format_selection(where: Mapping[str, Selector]) -> str:
    return _join_names([f"{name} {_format_selector(selector)}" for name, selector in where.items()])


def _format_selector(selector: Selector) -> str:
    if isinstance(selector, ValueFilter):
        bounds = {"above": selector.above, "below": selector.below}
        parts = [f"{word} {bound:g}" for word, bound in bounds.items() if bound is not None]
        return f"is {_join_names([*parts, *(f'not {level}' for level in selector.excluded)])}"
    return (
        f"in ({', '.join(map(str, selector))})" if isinstance(selector, tuple) else f"is {selector}"
    )


def _format_list(template: str, names: Sequence[str]) -> str:
    """Return `template` with `names` in its slot, or "" if there are no names."""
    return template.format(_join_names(names)) if names else ""


def _join_names(names: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))
