"""Selects the columns of a table that `data=text` reads."""

from collections.abc import Sequence
from typing import NamedTuple

from pretrain_lightning.data.table.cells import UNNAMED_PATTERN, Cells
from pretrain_lightning.data.table.roles import is_free_text
from pretrain_lightning.errors import InputError, format_list
from pretrain_lightning.messages import Message, NoteKind, Setting

_MAX_NAME_WORD_COUNT = 4


class TextColumns(NamedTuple):
    """Result of `select_text_columns`."""

    names: list[str]
    """Selected column names, with the largest column first."""
    notes: list[str]


def select_text_columns(
    tables: Sequence[Cells], column: str | None, reserved_names: Sequence[str]
) -> TextColumns:
    """Select `column`, or else the largest column and all other free-text columns.

    Args:
        tables: Table of `data.path`, followed by the tables of the other partitions.
        column: Value of `data.column`.
        reserved_names: Names of the target and weight columns, as spelled in `tables[0]`.
    """
    main_table = tables[0]
    candidates = [main_table.require_column(column)] if column else list(main_table.columns)
    candidates = [name for name in candidates if name not in reserved_names]
    if not candidates:
        raise InputError(f"{main_table.origin} needs a column of text besides the target.")
    largest_name = max(candidates, key=lambda name: main_table.columns[name].nbytes)
    if len(largest_name.split()) > _MAX_NAME_WORD_COUNT:
        raise InputError(
            f"{main_table.origin} starts with a document. Add a header row, such as: text"
        )
    other_names = [name for name in candidates if name != largest_name]
    text_names = [
        name
        for name in other_names
        if all(table.find_column(name) for table in tables) and is_free_text(main_table, name)
    ]
    unused_names = [
        name
        for name in other_names
        if name not in text_names and not UNNAMED_PATTERN.fullmatch(name)
    ]
    names = [largest_name, *text_names]
    notes: list[str] = []
    if text_names:
        hint = t"({Setting('data.column', 'NAME')} reads only one)"
        notes.append(Message(f"Text: {format_list(names, 40)}", hint))
    if unused_names:
        notes.append(
            Message(
                t"Left out: {format_list(unused_names, 40)} (not free text, or not in every file; "
                t"{Setting('data', 'table')} also reads numbers and categories)",
                kind=NoteKind.EXCLUDED_DATA,
            )
        )
    return TextColumns(names, notes)


def join_texts(columns: Sequence[Sequence[str]]) -> list[str]:
    """Return one document for each row of `columns`."""
    return list(map("\n".join, zip(*columns, strict=True)))
