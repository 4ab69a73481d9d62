"""Tokenisation, word counts and document hashes."""

import unicodedata

import numpy as np
import pandas as pd
import pytest

from pretrain_lightning.data.settings import read_source
from pretrain_lightning.data.source import InputSpec
from pretrain_lightning.data.text.documents import DocumentInputs, TextPreprocessor
from pretrain_lightning.data.text.words import tokenize_text
from pretrain_lightning.model.migration import migrate_metadata


def test_word_counts_are_invariant_to_unicode_form_and_case():
    decomposed = unicodedata.normalize("NFD", "Naïve café")
    preprocessor = DocumentInputs([decomposed], 10).fit_preprocessor(
        np.arange(1), InputSpec("auto")
    )
    assert preprocessor.words == ["café", "naïve"]
    assert preprocessor.count_words([decomposed, "naïve CAFÉ"]).toarray().tolist() == [
        [1, 1],
        [1, 1],
    ]


def test_document_hash_is_invariant_to_unicode_form():
    texts = ["café", unicodedata.normalize("NFD", "café"), "cafe"]
    composed_hash, decomposed_hash, unaccented_hash = DocumentInputs(texts, 10).hash_rows()
    assert composed_hash == decomposed_hash != unaccented_hash


@pytest.mark.parametrize(
    ("text", "expected_tokens"),
    [
        ("足球赛。ok", "足|球|赛|足球|球赛|ok"),
        ("हिन्दी भाषा", "हिन्दी|भाषा"),
        ("It isn't very good 👍", "it|is|not|very|good|👍|not good"),
    ],
    ids=["chinese", "devanagari", "negation_and_emoji"],
)
def test_tokenize_text_supports_any_script(text, expected_tokens):
    assert sorted(tokenize_text(text)) == sorted(expected_tokens.split("|"))


def test_format_2_model_uses_legacy_tokenizer(tmp_path):
    metadata = {"format": 2, "inputs": {"kind": "text", "words": ["isn", "足球"]}}
    preprocessor = TextPreprocessor(**migrate_metadata(metadata, tmp_path)["inputs"])
    assert preprocessor.count_words(["isn't 足球赛", "足球"]).toarray().tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    "columns", [["text"], ["text", "label"]], ids=["one_column", "two_columns"]
)
def test_semicolons_inside_document_are_not_separators(columns):
    texts = ["plain words"] * 9 + ["a &lt;b&gt; c; d; e"] + ["more words"] * 9
    pd.DataFrame({"text": texts, "label": "x"})[columns].to_csv("rows.csv", index=False)
    assert read_source({"name": "text", "path": "rows.csv"}).inputs.texts == texts
