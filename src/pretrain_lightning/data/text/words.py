"""Word tokenisation for any script, and bag-of-words counts."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import regex

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

_UNSPACED_CHARACTER = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー]"
_UNSPACED_SPAN_PATTERN = regex.compile(rf"{_UNSPACED_CHARACTER}+")
_UNICODE_WORD_PATTERN = regex.compile(r"\w{2,}|\p{Hangul}|\p{Extended_Pictographic}")
_BASIC_WORD_PATTERN = re.compile(r"\w\w+")
_CONTRACTION_PATTERN = re.compile(r"n['\u2019]t\b|(?<=\bcan)not\b")
_NEGATIONS = {"no", "nor", "not", "never", "without"}
_NEGATIONS |= {"nicht", "kein", "keine", "niet", "pas", "non", "não", "nie", "\u043d\u0435"}


def tokenize_text(text: str) -> list[str]:
    """Return the lower-case words of `text`, followed by its n-grams.

    The n-grams are the character unigrams and bigrams of scripts without spaces, and the bigram
    of each negation with the next word that is not a stop word.
    """
    text = _CONTRACTION_PATTERN.sub(" not", _normalize_text(text))
    ngrams = []
    if text.isascii():
        words = _BASIC_WORD_PATTERN.findall(text)
    else:
        for span in _UNSPACED_SPAN_PATTERN.findall(text):
            graphemes = regex.findall(r"\X", span)
            ngrams += [*graphemes, *map("".join, pairwise(graphemes))]
        words = _UNICODE_WORD_PATTERN.findall(_UNSPACED_SPAN_PATTERN.sub(" ", text))
    if not _NEGATIONS.isdisjoint(words):
        content_words = (word for word in words if word not in get_stop_words())
        ngrams += [
            f"{word} {next_word}"
            for word, next_word in pairwise(content_words)
            if word in _NEGATIONS
        ]
    return words + ngrams


def tokenize_legacy_text(text: str) -> list[str]:
    """Tokenise `text` as models of formats 1 and 2 require: runs of two or more word characters."""
    return _BASIC_WORD_PATTERN.findall(_normalize_text(text))


def estimate_word_count(text: str) -> float:
    """Return the word count of `text`. Two characters of a script without spaces are one word."""
    spaced_word_count = len(_UNSPACED_SPAN_PATTERN.sub(" ", text).split())
    unspaced_character_count = len("".join(_UNSPACED_SPAN_PATTERN.findall(text)))
    return spaced_word_count + unspaced_character_count / 2


@cache
def get_stop_words() -> frozenset[str]:
    """Return scikit-learn's English stop words, except for negations."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS  # Deferred: a slow import.

    return ENGLISH_STOP_WORDS - _NEGATIONS


def count_words(
    texts: Iterable[str],
    vocabulary: Sequence[str],
    tokenizer: Callable[[str], list[str]] = tokenize_text,
) -> csr_matrix:
    """Return the counts of `vocabulary` in `texts`, of shape (texts, vocabulary)."""
    return _make_vectorizer(tokenizer, vocabulary=vocabulary).transform(texts)


class WordCounts:
    """Counts of every word in `texts`, from which each split selects its vocabulary."""

    def __init__(self, texts: Iterable[str]) -> None:
        vectorizer = _make_vectorizer(tokenize_text)
        # A dummy document prevents CountVectorizer's error for an empty vocabulary.
        self._counts = vectorizer.fit_transform([*texts, "the"])[:-1]
        self._words = vectorizer.get_feature_names_out()

    def build_vocabulary(
        self, indices: np.ndarray | slice, max_size: int, excluded_words: Iterable[str] = ()
    ) -> list[str]:
        """Return the `max_size` most frequent words of the texts at `indices`, alphabetically."""
        frequencies = np.ravel(self._counts[indices].sum(axis=0))
        excluded_set = set(excluded_words)
        frequencies[[word in excluded_set for word in self._words]] = 0
        top_indices = np.argsort(-frequencies, kind="stable")[:max_size]
        return self._words[np.sort(top_indices[frequencies[top_indices] > 0])].tolist()

    def select_words(self, vocabulary: Sequence[str]) -> csr_matrix:
        """Return counts of shape (texts, vocabulary), for a result of `build_vocabulary`."""
        return self._counts[:, np.searchsorted(self._words, vocabulary)]


def _normalize_text(text: str) -> str:
    return unicodedata.normalize("NFC", text).lower()


def _make_vectorizer(tokenizer: Callable[[str], list[str]], **options: Any) -> Any:
    from sklearn.feature_extraction.text import CountVectorizer  # Deferred: a slow import.

    return CountVectorizer(analyzer=tokenizer, dtype=np.float32, **options)
