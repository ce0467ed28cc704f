"""Split text into sentences, and normalize it for phrase matching."""

import re

_END = re.compile(r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St)\.)\s+(?![a-z])|\n+")


def split_sentences(text: str) -> list[str]:
    """Split `text`, but not after an initial or a title, nor before a lower-case letter."""
    return [sentence.strip() for sentence in _END.split(text) if sentence.strip()]


def normalize_words(text: str) -> str:
    """Return `text` without case or punctuation, padded so that `in` matches whole words."""
    words = re.findall(r"\w+", text.casefold())
    return f" {' '.join(words) or text.strip()} "
