"""The error for invalid input, and suggestions for its messages."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """Invalid input or usage. The message gives the location, the cause and the next step."""


def suggest_name(word: object, known: Iterable[object]) -> str:
    """Return a sentence with the name in `known` that is closest to `word`, or with them all."""
    names = [str(name) for name in known]
    close = difflib.get_close_matches(str(word), names, n=1)
    listed = ", ".join(names if len(names) <= 20 else [*names[:20], "..."])
    return f'Did you mean "{close[0]}"?' if close else f"Choose from: {listed or '(none)'}."
