"""Prompt templates. `{name}` is replaced once, and `{=text}` puts braces around `text`."""

import re
from collections.abc import Collection, Iterable

from harness.errors import InputError
from harness.spec.items import Item

_SLOT = re.compile(r"\{(\w+)\}")
_SLOT_OR_LITERAL = re.compile(r"\{(\w+)\}|\{=((?:[^{}]|\{\w+\})*)\}")
_JINJA_SYNTAX = re.compile(r"\{(\{-?\s*[^\W\d][^{}]*\}|%[^{}]*%)\}")
_BRACED_TEXT = re.compile(r"\{([^{}]*)\}")
# A name with spaces, hyphens, attributes, indices, a Jinja filter or a format specification.
_OTHER_SLOT_SYNTAX = re.compile(r"""\s*[^\W\d][\w .|\-\[\]'"]*([:!]\S*)?\s*""")


def list_slots(template: str) -> list[str]:
    """Return the distinct slot names of `template`, in order."""
    return list(dict.fromkeys(_SLOT.findall(template)))


def fill_slots(template: str, /, **texts: str) -> str:
    """Return `template` with each slot replaced by its value in `texts`."""

    def replace_match(match: re.Match[str]) -> str:
        return texts[match[1]] if match[1] else f"{{{fill_slots(match[2], **texts)}}}"

    return _SLOT_OR_LITERAL.sub(replace_match, template)


def fill_from_item(template: str, item: Item) -> str:
    """Return `template` with each slot replaced by the field of `item` that has its name."""
    return fill_slots(template, **{slot: item.text(slot) for slot in list_slots(template)})


def remove_slot_line(template: str, slot: str) -> str:
    """Return `template` without the lines that contain `slot`."""
    return "\n".join(line for line in template.split("\n") if slot not in list_slots(line))


def require_slots(key: str, template: str, names: Iterable[str]) -> None:
    """Raise InputError unless `template`, the setting `key`, has exactly the slots `names`."""
    if set(list_slots(template)) != set(names):
        expected = " and ".join(f"{{{name}}}" for name in names)
        raise InputError(
            f"{key} must hold {expected}, and no other name in braces; it has the slots "
            f"{list_slots(template)}."
        )


def reject_unfilled_slots(template: str, columns: Collection[str]) -> None:
    """Raise InputError if `template` has braces that resemble a slot, or name one of `columns`."""
    if match := _JINJA_SYNTAX.search(template):
        raise InputError(
            f"the template holds {match[0]}, whose braces would reach the model. It is no Jinja "
            "template: a slot is one word in single braces. To keep the outer braces, put = after "
            "the first one."
        )
    for text in _BRACED_TEXT.findall(_SLOT_OR_LITERAL.sub("_", template).replace("{_}", "")):
        if text.strip() in columns or _OTHER_SLOT_SYNTAX.fullmatch(text):
            raise InputError(
                f"the template holds {{{text}}}, which would reach the model unfilled. A slot is "
                "one word in braces, and `fields: {NAME: COLUMN}` gives any column such a name. "
                f"For literal braces, write {{={text}}}."
            )
