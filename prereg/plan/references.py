"""Compile `labelled` and `corrected_by`: the clusters that get reference labels, and their use."""

from collections.abc import Mapping

from harness.errors import InputError, suggest_name
from harness.spec.items import RunDesign
from harness.spec.layout import ITEMS
from harness.spec.rng import shuffle_names
from prereg.analysis.columns import Columns
from prereg.study.locks import Cell, Reference


def draw_labelled_clusters(
    design: RunDesign, shares: Mapping[str, float], seed: int
) -> dict[str, tuple[str, ...]]:
    """Return, for each measure in `shares`, that share of the clusters of `design`, by `seed`.

    Raises:
        InputError: a key of `shares` is no measure of the run.
    """
    if not shares:
        return {}
    clusters = design.tables[ITEMS].clusters.take(design.roles["all"]).unique().to_pylist()
    order = shuffle_names(clusters, seed, "labelled")
    for name in shares.keys() - design.measures.keys():
        raise InputError(
            f'`labelled` takes measures of the run, got "{name}". '
            f"{suggest_name(name, design.measures)}"
        )
    return {
        name: tuple(sorted(order[: max(round(share * len(order)), 1)]))
        for name, share in shares.items()
    }


def find_reference(name: str, runs: Mapping[str, Columns]) -> Reference:
    """Return the one of `runs` that holds the reference labels `name`, or raise InputError."""
    matches = [
        run
        for run, columns in runs.items()
        if not columns.run.labelled.keys().isdisjoint(columns.run.list_inputs(name))
    ]
    if len(matches) != 1:
        raise InputError(
            f'corrected_by needs exactly one run of the family to list "{name}" under `labelled`, '
            f"and {len(matches)} do."
        )
    return Reference(matches[0], name)


def check_reference(cell: Cell, reference: Reference, runs: Mapping[str, Columns]) -> None:
    """Raise InputError unless `reference` labels the clusters and the conditions of `cell`."""
    labels = runs[reference.run]
    clusters = labels.run.items.cluster or ("item",)
    if cell.cluster != clusters or len(clusters) > 1:
        raise InputError(
            "corrected_by needs one clustering, the one that the labels are drawn by "
            f"({', '.join(clusters)}), got {', '.join(cell.cluster)}."
        )
    if reference.measure in labels.run.labels:
        raise InputError(f'"{reference.measure}" holds labels. Name the measure it is mapped to.')
    label_factors = labels.find_stages([reference.measure])[0].grid.factors
    for source in cell.sources:
        if len(source.runs) > 1 or source.runs != cell.sources[0].runs:
            raise InputError("corrected_by needs the judge's rows in one run. Name it in `where`.")
        if source.measure == reference.measure:
            raise InputError(
                f'`measure` and `corrected_by` must have different names, got "{source.measure}" '
                "for both. Rename the measure that holds the labels."
            )
        if source.measure != cell.sources[0].measure:
            raise InputError(f'"{reference.measure}" can correct only one other measure.')
        judge_factors = runs[source.runs[0]].find_stages([source.measure])[0].grid.factors
        varying = {name for name, levels in judge_factors.items() if len(levels) > 1}
        if differing := (varying - label_factors.keys()) | (
            label_factors.keys() - judge_factors.keys()
        ):
            raise InputError(
                f'"{reference.measure}" must have the factors of "{source.measure}", and they '
                f'differ in "{min(differing)}".'
            )
