"""Parser for target cells that list labels, in common serialisation formats."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_SCALAR = r"[-+]?\d+(?:\.\d*)?|(?i:true|false|none|null|nan|<na>)"
_LITERAL = re.compile(rf"(?:np\.\w+\()?({_QUOTED}|{_SCALAR})\)?")
"""Pattern of one item in Python, JSON or NumPy syntax, such as 'a', 1. or np.int64(1)."""
_LITERALS = re.compile(rf"\s*(?:{_LITERAL.pattern}(?:\s*,\s*|\s+|$))*+")
_BRACKETS = re.compile(r"\[(.*)\]|\{(.*)\}|(?:c|set)?\((.*)\)", re.DOTALL)
_CHOICES = re.compile(r'\{\s*"choices"\s*:\s*(\[.*\])\s*\}', re.DOTALL)
_SEPARATORS = re.compile(r"[;|,]")
_NULLS = {"none", "null", "nan", "<na>"}


class LabelList(NamedTuple):
    items: list[str | None]
    """The items as text. None is a null, such as an unknown indicator."""
    is_literal: bool = False
    """Whether the cell is a bracketed list of quoted strings, numbers, booleans and nulls."""


def parse_label_list(text: str) -> LabelList:
    """Parse `['a', 'b']`, `[1 0 1]`, `{a,b}`, `a;b` or Label Studio's `{"choices": ["a"]}`.

    Raises:
        ValueError: If `text` is a nested list or a mapping.
    """
    text = text.strip()
    if choices := _CHOICES.fullmatch(text):
        text = choices[1]
    if brackets := _BRACKETS.fullmatch(text):
        content = brackets[brackets.lastindex or 0]
        if _LITERALS.fullmatch(content):
            return LabelList(list(map(_decode_literal, _LITERAL.findall(content))), True)
        if not re.search(r"""[][(){}]|^\s*["']""", content):
            text = content
    if re.match(r"""[\[{]\s*["'\[{]""", text):
        raise ValueError(text)
    items = (item.strip() for item in _SEPARATORS.split(text))
    return LabelList([_strip_quotes(item) for item in items if item])


def are_unquoted_lists(cells: Sequence[str]) -> bool:
    """Return whether the distinct `cells` are label lists although not all are literals.

    Label Studio writes one choice as plain text and several as JSON. PostgreSQL and Java write
    `{a,b}` and `[a, b]`, which unlike bracketed class names differ in length and share items.
    """
    if any(map(_CHOICES.fullmatch, cells)):
        return True
    if not all(re.fullmatch(r"\[[^][(){}\"']*\]|\{[^][(){}\"']*\}", cell) for cell in cells):
        return False
    lists = [parse_label_list(cell).items for cell in cells]
    items = [item for cell_items in lists for item in cell_items if item]
    has_names = not all(re.fullmatch(_SCALAR, item) for item in items)
    return has_names and len(set(map(len, lists))) > 1 and len(set(items)) < len(items)


def serialise_list_cells(values: Any) -> np.ndarray | None:
    """Return one JSON text for each element of `values`, or None if they are not label lists.

    A list of equally long lists is a matrix, and also gives None. Missing elements stay None.
    """
    if isinstance(values, pd.DataFrame) and values.shape[1] == 1:
        values = values.iloc[:, 0]
    is_sequence = isinstance(values, list | tuple)
    if not (is_sequence or (getattr(values, "ndim", 0) == 1 and values.dtype.kind == "O")):
        return None
    lists = [cell for cell in values if _is_list(cell)]
    has_sets = any(isinstance(cell, set | frozenset) for cell in lists)
    is_matrix = len(lists) == len(values) and len(set(map(len, lists))) == 1 and not has_sets
    if not lists or (is_sequence and is_matrix):
        return None
    return np.array([_serialise_cell(cell) for cell in values], object)


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple | set | frozenset) or getattr(cell, "ndim", 0) == 1


def _serialise_cell(cell: Any) -> str | None:
    if not _is_list(cell):
        if pd.isna(cell) is True or not str(cell).strip():
            return None
        cell = [cell]
    items = [item.item() if hasattr(item, "item") else item for item in cell]
    items = sorted(items, key=str) if isinstance(cell, set | frozenset) else items
    return json.dumps([None if pd.isna(item) is True else item for item in items], default=str)


def _decode_literal(literal: str) -> str | None:
    if literal[0] in "'\"":
        return _strip_quotes(literal).strip()
    return None if literal.lower() in _NULLS else re.sub(r"\.0*$", "", literal)


def _strip_quotes(text: str) -> str:
    if not re.fullmatch(_QUOTED, text):
        return text
    with suppress(ValueError, SyntaxError):
        return json.loads(text) if text[0] == '"' else ast.literal_eval(text)
    return text[1:-1]
