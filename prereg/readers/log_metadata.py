"""The settings of an evaluation, under the same names for every tool."""

import re
from dataclasses import asdict, dataclass

# The optional prefix is an Inspect provider, as in hf//models/base.
_ABSOLUTE_PATH = re.compile(
    r"(?P<provider>[\w-]+/)?(?:[/\\~]|[A-Za-z]:[/\\])(?:.*[/\\])?(?P<name>[^/\\]+)[/\\]*"
)


@dataclass(frozen=True)
class LogMetadata:
    """What a log states about its run. A setting that the log does not state is None."""

    model: str | None = None
    revision: str | None = None
    task: str | None = None
    num_fewshot: int | None = None
    temperature: float | None = None
    max_tokens: int | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        for name in ("model", "revision", "task"):
            value = getattr(self, name)
            text = None if value in (None, "") else strip_local_path(str(value))
            object.__setattr__(self, name, text)
        for name in ("num_fewshot", "temperature", "max_tokens", "seed"):
            if type(getattr(self, name)) not in (int, float):
                object.__setattr__(self, name, None)

    def to_dict(self) -> dict[str, str | int | float]:
        """Return the settings that are not None."""
        return {name: value for name, value in asdict(self).items() if value is not None}


def strip_local_path(name: str) -> str:
    """Reduce an absolute path in `name` to its last component, since a record stores no path."""
    match = _ABSOLUTE_PATH.fullmatch(name)
    return (match["provider"] or "") + match["name"] if match else name
