"""Bag-of-words inputs for documents from table columns or a directory of files."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
import pandas as pd
from pydantic import Field

from pretrain_lightning.data.array.source import concatenate_targets
from pretrain_lightning.data.dialect import Dialect
from pretrain_lightning.data.directories import DirectoryListing
from pretrain_lightning.data.media import Media, hash_texts
from pretrain_lightning.data.source import (
    DataSource,
    InputBlock,
    InputSpec,
    Partition,
    Preprocessor,
    expand_partitions,
)
from pretrain_lightning.data.table.image_paths import describe_image_command, find_image_columns
from pretrain_lightning.data.table.joined_tables import read_joined_tables
from pretrain_lightning.data.table.label_files import ColumnNames
from pretrain_lightning.data.table.source import read_targets
from pretrain_lightning.data.targets import Targets, TargetSpec
from pretrain_lightning.data.text.columns import join_texts, select_text_columns
from pretrain_lightning.data.text.files import (
    TEXT_SUFFIXES,
    as_texts,
    get_column_texts,
    read_document_blocks,
)
from pretrain_lightning.data.text.words import (
    WordCounts,
    count_words,
    get_stop_words,
    tokenize_legacy_text,
    tokenize_text,
)
from pretrain_lightning.errors import InputError, format_list
from pretrain_lightning.messages import Message, NoteKind, Setting
from pretrain_lightning.nn.units import Counts

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

DEFAULT_VOCABULARY_SIZE = 2_000


class TextPreprocessor(Preprocessor):
    """Encoder of documents as log-scaled word counts that sum to `Counts.DOCUMENT_LENGTH`."""

    kind: Literal["text"] = "text"
    words: list[str]
    column: str | None = None
    """Table column that holds the documents, or None if they came from files or a list."""
    further_columns: list[str] = Field(default_factory=list)
    """Additional columns whose texts are appended to the text of `column`."""
    any_script: bool = True
    """Whether to use `tokenize_text`. Formats 1 and 2 use `tokenize_legacy_text`."""
    is_sparse: ClassVar[bool] = True

    @property
    def input_shape(self) -> list[int]:
        return [len(self.words)]

    @property
    def required_columns(self) -> list[str]:
        return [self.column, *self.further_columns] if self.column else []

    @property
    def units(self) -> str:
        return "counts"

    def describe_inputs(self) -> str:
        return "log-scaled word counts, as `load(run).metadata.inputs` encodes them"

    def count_words(self, documents: Iterable[str]) -> csr_matrix:
        tokenizer = tokenize_text if self.any_script else tokenize_legacy_text
        return count_words(documents, self.words, tokenizer)

    def encode(self, counts: csr_matrix) -> np.ndarray:
        """Return dense network inputs for `counts` of shape (documents, words)."""
        inputs = counts.log1p().toarray()
        inputs[~inputs.any(axis=1)] = 1  # A document without vocabulary words is uniform.
        return inputs * (Counts.DOCUMENT_LENGTH / inputs.sum(axis=1, keepdims=True))

    def decode(self, inputs: np.ndarray) -> pd.DataFrame:
        top_words = np.array(self.words)[np.argsort(-inputs)[:, : Counts.DOCUMENT_LENGTH]]
        return pd.DataFrame({self.column or "text": list(map(" ".join, top_words))})

    def read_blocks(self, samples: Any, dialect: Dialect) -> Iterator[InputBlock]:
        for block in read_document_blocks(samples, self.column, self.width, dialect):
            extra_texts = [get_column_texts(block, name) for name in self.further_columns]
            documents = join_texts([block.inputs, *extra_texts])
            yield block._replace(inputs=self.encode(self.count_words(documents)))


class DocumentInputs:
    """Raw documents and their word counts.

    Args:
        texts: Text of each document.
        max_vocabulary_size: Maximum number of words that a preprocessor counts.
        columns: Table columns from which `texts` were joined, if any.
    """

    def __init__(
        self, texts: Sequence[str], max_vocabulary_size: int, columns: Sequence[str] = ()
    ) -> None:
        self.texts = texts
        self.columns = list(columns)
        self.words = WordCounts(texts)
        vocabulary = self.words.build_vocabulary(slice(None), max_vocabulary_size, get_stop_words())
        self.shape: tuple[int, ...] = (len(vocabulary),)
        if not vocabulary:
            raise InputError(
                f"The {len(texts):,} documents contain no words for a vocabulary.",
                t"Check {Setting('data.column')}.",
            )

    def fit_preprocessor(self, indices: np.ndarray, spec: InputSpec) -> TextPreprocessor:
        vocabulary = self.words.build_vocabulary(indices, self.shape[0], get_stop_words())
        column = self.columns[0] if self.columns else None
        return TextPreprocessor(words=vocabulary, column=column, further_columns=self.columns[1:])

    def get_word_counts(self, preprocessor: Preprocessor) -> csr_matrix:
        """Return the counts of `preprocessor.words`, of shape (documents, words)."""
        assert isinstance(preprocessor, TextPreprocessor)
        if preprocessor.any_script:
            return self.words.select_words(preprocessor.words)
        return preprocessor.count_words(self.texts)

    def make_sample_reader(self, preprocessor: Preprocessor) -> Callable[[np.ndarray], np.ndarray]:
        assert isinstance(preprocessor, TextPreprocessor)
        counts = self.get_word_counts(preprocessor)
        return lambda indices: preprocessor.encode(counts[indices])

    def hash_rows(self, rng: np.random.Generator | None = None) -> np.ndarray:
        if rng:  # The shuffled baseline has no duplicates: documents are not equal by chance.
            return np.arange(len(self.texts), dtype=np.uint64)
        return hash_texts(self.texts)

    def iterate_content(self) -> Iterator[bytes | memoryview]:
        yield repr(self.shape).encode()
        yield self.hash_rows().data


def read_text(
    paths: dict[Partition, Path],
    column: str | None,
    target_names: Sequence[str],
    max_vocabulary_size: int,
    spec: TargetSpec,
    dialect: Dialect,
    extra_paths: Sequence[Path] = (),
) -> DataSource:
    """Read documents and their targets from directories or tables.

    Args:
        paths: Directory or table of each partition.
        column: Text column of the tables, or None to select the columns automatically.
        target_names: Target columns of the tables.
        max_vocabulary_size: Maximum number of words to count.
        spec: Target settings.
        dialect: Overrides of the file format.
        extra_paths: Tables whose rows are appended to those of `paths[Partition.UNASSIGNED]`.
    """
    main_path = paths[Partition.UNASSIGNED]
    if any(path.is_dir() != main_path.is_dir() for path in paths.values()):
        raise InputError(
            f"The paths {format_list(paths.values())} mix directories and files. Pass all "
            "documents as directories, or all as tables."
        )
    if main_path.is_dir() and not (column or target_names):
        frames, targets, notes = _read_directories(paths, dialect)
    else:
        frames, targets, notes = _read_tables(
            paths, extra_paths, column, target_names, spec, dialect
        )
    partitions = expand_partitions(zip(paths, map(len, frames), strict=True))
    source = make_text_source(main_path.name, pd.concat(frames), partitions, max_vocabulary_size)
    source.targets = targets
    source.notes += notes
    return source


def _read_directories(
    paths: dict[Partition, Path], dialect: Dialect
) -> tuple[list[pd.DataFrame], Targets | None, list[str]]:
    """Return the texts of each partition, the targets from subdirectory names, and notes."""
    listings = {
        partition: DirectoryListing.from_path(directory, TEXT_SUFFIXES)
        for partition, directory in paths.items()
    }
    frames = [
        pd.DataFrame({"": as_texts(listing.files, dialect)}, listing.names, dtype=object)
        for listing in listings.values()
    ]
    labels = [
        None if partition == Partition.TRAIN else listing.get_labels()
        for partition, listing in listings.items()
    ]
    targets = concatenate_targets(
        zip(labels, map(len, frames), strict=True), TargetSpec(no_label=())
    )
    return frames, targets, [note for listing in listings.values() for note in listing.notes]


def _read_tables(
    paths: dict[Partition, Path],
    extra_paths: Sequence[Path],
    column: str | None,
    target_names: Sequence[str],
    spec: TargetSpec,
    dialect: Dialect,
) -> tuple[list[pd.DataFrame], Targets | None, list[str]]:
    """Return the text columns of each partition, the targets, and notes."""
    column_names = ColumnNames(targets=target_names, inputs=[column] if column else [])
    joined = read_joined_tables(paths, extra_paths, column_names, spec, dialect)
    tables = list(joined.tables.values())
    main_table = joined.tables[Partition.UNASSIGNED]
    target_names = list(map(main_table.require_column, target_names))
    weight_names = [main_table.require_column(spec.weight)] if spec.weight else []
    selection = select_text_columns(tables, column, [*target_names, *weight_names])
    if selection.names[0] in find_image_columns(main_table):
        raise InputError(describe_image_command(main_table, selection.names[0], target_names))
    frames = [
        pd.DataFrame(
            {name: cells.get_strings(name) for name in selection.names},
            [f"{path.name}, row {row_name}" for row_name in cells.get_row_names()],
            dtype=object,
        )
        for path, cells in zip(paths.values(), tables, strict=True)
    ]
    targets, notes = read_targets(joined.tables, target_names, spec)
    if targets and joined.identities:
        joined.identities.reject_conflicts(targets)
    return frames, targets, notes + selection.notes + joined.notes


def make_text_source(
    source_name: str, texts: pd.DataFrame, partitions: np.ndarray, max_vocabulary_size: int
) -> DataSource:
    """Return a source without targets.

    Args:
        source_name: Name of the source in messages.
        texts: Text columns of a table, or the single column "" for other documents. The index
            holds the name of each sample.
        partitions: `Partition` of each sample.
        max_vocabulary_size: Maximum number of words to count.
    """
    columns = {str(name): series.tolist() for name, series in texts.items()}
    column_names = [name for name in columns if name]
    inputs = DocumentInputs(join_texts(list(columns.values())), max_vocabulary_size, column_names)
    origin = f"the column {format_list(column_names)}" if column_names else "the documents"
    note = Message(
        f"Inputs: the {inputs.shape[0]:,} most frequent words in {origin}",
        t"({Setting('data.words')})",
        kind=NoteKind.INPUT_FORMAT,
    )
    media = Media(dict(columns), texts.index)
    return DataSource(source_name, inputs, None, partitions, notes=[note], media=media)
