"""`numbers.tex`: a LaTeX macro for each figure, so that a paper copies no number by hand."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from harness.spec.layout import Level
from prereg.analysis.verdict import Verdict

# The format of each field of a cell. They match the tables of the report.
CELL_FORMATS = {
    **dict.fromkeys(("n", "clusters", "concordant_seeds", "missing_rows", "filtered_rows"), "d"),
    **dict.fromkeys(("estimate", "ci_low", "ci_high"), ".3g"),
    **dict.fromkeys(("p", "p_adjusted"), ".2g"),
    **dict.fromkeys(("standardised_effect", "share_improved"), ".3g"),
}

_SPECIAL = re.compile(r"[^\w.=+-]")
_PREAMBLE = r"""% Written by `prereg report`. Input this file, and cite a figure as \prereg{KEY}.
\providecommand*{\preregdefine}[2]{\expandafter\def\csname prereg:\detokenize{#1}\endcsname{#2}}
\providecommand*{\prereg}[1]{%
  \ifcsname prereg:\detokenize{#1}\endcsname\csname prereg:\detokenize{#1}\endcsname
  \else\PackageError{prereg}{The record has no figure \detokenize{#1}}{See numbers.tex.}\fi}
"""


def render_numbers(verdict: Verdict) -> str:
    """Return the macros for every defined figure of every cell and gate in `verdict`."""
    definitions = (f"\\preregdefine{{{key}}}{{{text}}}\n" for key, text in _iter_values(verdict))
    return _PREAMBLE + "".join(definitions)


def _iter_values(verdict: Verdict) -> Iterator[tuple[str, str]]:
    gate_keys = _build_keys([_list_names("gate", g.name, at=g.at) for g in verdict.gates])
    cell_keys = _build_keys([_list_names(c.family, c.test, at=c.at) for c in verdict.cells])
    yield "record", verdict.record
    yield "lock", verdict.lock
    for key, gate in zip(gate_keys, verdict.gates, strict=True):
        text = gate.verdict.replace("_", " ")
        labels = [] if gate.standing == "confirmatory" else [str(gate.standing)]
        if gate.descriptive:
            labels.append("descriptive")
        yield f"{key}/verdict", f"{text} ({', '.join(labels)})" if labels else text
        yield f"{key}/standing", gate.standing
    for key, cell in zip(cell_keys, verdict.cells, strict=True):
        for field, number_format in CELL_FORMATS.items():
            if (value := getattr(cell, field)) is not None:
                yield f"{key}/{field}", _format_math(format(value, number_format))


def _list_names(*names: str, at: dict[str, Level]) -> tuple[str, ...]:
    return (*names, *(f"{name}={level}" for name, level in at.items()))


def _build_keys(paths: Sequence[tuple[str, ...]]) -> Iterator[str]:
    """Yield a distinct key for each of `paths`, which never names another of them.

    A path that repeats, as that of an amended gate does, gets its ordinal after a colon.
    """
    short_keys = {path: "/".join(_SPECIAL.sub("-", name) for name in path) for path in paths}
    path_counts = Counter(short_keys.values())
    counts: Counter[str] = Counter()
    for path in paths:
        if path_counts[key := short_keys[path]] > 1:
            key = "/".join(_SPECIAL.sub(lambda m: f"({ord(m[0]):x})", name) for name in path)
        counts[key] += 1
        yield key if counts[key] == 1 else f"{key}:{counts[key]}"


def _format_math(number: str) -> str:
    mantissa, _, exponent = number.replace("inf", r"\infty").partition("e")
    power = rf"\times10^{{{int(exponent)}}}" if exponent else ""
    return rf"\ensuremath{{{mantissa}{power}}}"
