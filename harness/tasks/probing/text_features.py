"""Text-only features. If they predict a label, the label is confounded with the text."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from scipy.sparse import hstack
lazy from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer

from harness.tasks.splits import Mask


class TextFeatures:
    """Counts the terms of each text once. A split uses only the terms of its training items."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = texts

    def compute_word_tfidf(self, training: Mask) -> Any:
        """Return the word TF-IDF matrix, fitted on the `training` items."""
        return _compute_tfidf(self._words, training)

    def compute_character_tfidf(self, training: Mask) -> Any:
        """Return the character n-gram TF-IDF matrix, fitted on the `training` items."""
        return _compute_tfidf(self._characters, training)

    def compute_joint_tfidf(self, training: Mask) -> Any:
        """Return the word and character matrices side by side, fitted on the `training` items."""
        return hstack(
            [self.compute_word_tfidf(training), self.compute_character_tfidf(training)],
            format="csr",
        )

    @cached_property
    def metadata(self) -> NDArray[np.float64]:
        """Return character and word counts, and the shares of digits, capitals and punctuation."""
        predicates = (str.isdigit, str.isupper, lambda c: not (c.isalnum() or c.isspace()))
        return np.array(
            [
                [len(text), len(text.split()), *(np.mean([*map(k, text)]) for k in predicates)]
                for text in self.texts
            ]
        )

    @cached_property
    def _words(self) -> Any:
        return self._count_terms(token_pattern=r"\w+")

    @cached_property
    def _characters(self) -> Any:
        return self._count_terms(analyzer="char_wb", ngram_range=(3, 5))

    def _count_terms(self, **options: Any) -> Any:
        return CountVectorizer(**options).fit_transform(self.texts)


def _compute_tfidf(counts: Any, training: Mask) -> Any:
    training_terms = counts[:, counts[training].getnnz(axis=0) > 0]
    return TfidfTransformer().fit(training_terms[training]).transform(training_terms)
