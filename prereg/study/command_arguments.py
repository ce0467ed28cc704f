"""The argument list of a `command` run: its placeholders, and the form that a record stores."""

import re
from collections.abc import Iterable, Mapping

from ledgers.canonical_json import hash_bytes

OUTPUT_DIRECTORY = "output_directory"
ITEM_PLACEHOLDERS = ("items", "item_ids", "item_tasks", "item_ids_by_task")
SUBTASK = "task"
# Linux refuses to start a program with a longer argument.
MAX_ARGUMENT_BYTES = 2**17 - 1

# `{{name}}` is the literal text `{name}`. Braces around anything but a name, as in JSON, are text.
_PLACEHOLDER = re.compile(r"\{(?P<escaped>\{[^\W\d][\w-]*\})\}|\{(?P<name>[^\W\d][\w-]*)\}")
# The name of a home directory is a user name, so it is matched whole, also as the last component.
_ABSOLUTE_DIRECTORY = re.compile(
    r"""(?x)
    (?: (?<![^\s=,"'(\[]) (?P<prefix> file:// | -[A-Za-z] | [\w-]+/(?=/) )? | (?<=:)(?!//) )
    (?P<directory>
        (?: / | [A-Za-z]:[/\\] | ~[\w.-]+/ )
        (?: (?:home|Users)[/\\] (?: [\w.-]+(?:\ [\w.]+)?[/\\] | [\w.-]+ (?![^\s=,"'\])]) )
          | [^\s=,"'/\\]+[/\\] )+
      | ~[\w.-]+/
    )"""
)
_SECRET_NAME = r"""(?:\w[\w-]*[_-])?(?:
    (?:api|access|secret|subscription)[_-]?key | secret | passw(?:or)?d
    | (?:hf|hub|github|auth|access|api|bearer|session)[_-]?token
) | token"""
# Each pattern's group `name` is safe to print. A value that starts with $ names a variable.
_SECRET_PATTERNS = tuple(
    re.compile(pattern, re.IGNORECASE | re.VERBOSE)
    for pattern in (
        rf"""(?<![\w-]) (?P<name> -{{0,2}}(?:{_SECRET_NAME}) ) = (?!["']?\$) \S""",
        rf"""(?<![\w-]) (?P<name> --?(?:{_SECRET_NAME}) ) (?: $ | \s+ (?!["']?\$) \S )""",
        rf"""["'] (?!token["']) (?P<name> {_SECRET_NAME} ) ["'] \s* : \s* ["'] [^"'$]""",
        r"""(?P<name> api-key | authorization ) ["']? : \s* (?![^,]*\$) \S""",
        r"(?P<name> [?&](?:key|sig) ) = [^$]",
        r"(?P<name> :// ) [^\s/:@]* : [^\s/@$]+ @",
        r"(?<![\w/-]) (?P<name> sk- | AIza ) [\w-]{32}",
        r"(?<![\w-]) (?P<name> hf_ | gh[opsu]_ ) [a-z\d]{32}",
    )
)


def find_placeholders(arguments: Iterable[str]) -> set[str]:
    """Return the names of the placeholders in `arguments`."""
    matches = (match for argument in arguments for match in _PLACEHOLDER.finditer(argument))
    return {match["name"] for match in matches if match["name"]}


def expand_placeholders(arguments: Iterable[str], values: Mapping[str, str]) -> list[str]:
    """Replace each placeholder in `arguments` with its entry in `values`, in a single pass."""
    return [
        _PLACEHOLDER.sub(lambda match: match["escaped"] or values[match["name"]], argument)
        for argument in arguments
    ]


def escape_placeholders(argument: str) -> str:
    """Return the template that expands to the literal text `argument`."""
    return _PLACEHOLDER.sub(lambda match: f"{{{match[0]}}}", argument)


def redact_directories(argument: str) -> str:
    """Replace the directory of each absolute path in `argument` with a prefix of its SHA-256.

    The lock then binds the path without disclosing it.
    """
    return _ABSOLUTE_DIRECTORY.sub(
        lambda match: f"{match['prefix'] or ''}<{hash_bytes(match['directory'].encode())[:12]}>/",
        argument,
    )


def find_secret_option(arguments: Iterable[str]) -> str | None:
    """Return the name or prefix of the first credential in `arguments`, without its value."""
    matches = (pattern.search(argument) for argument in arguments for pattern in _SECRET_PATTERNS)
    return next((match["name"] for match in matches if match), None)
