"""Table reading: file formats, invalid input, labels and column roles."""

import gzip
import unicodedata
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from pretrain_lightning import InputError
from pretrain_lightning.data.settings import read_source

rng = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "length": rng.normal(40, 5, 60).round(1),
        "mass": np.where(rng.random(60) < 0.1, np.nan, rng.integers(3000, 5000, 60)),
        "island": rng.choice(["Biscoe", "Île Dream"], 60),
        "species": rng.choice(["Adélie", "Gentoo"], 60),
    }
)
CLEAN_CSV = TABLE.to_csv(index=False)
LINES = CLEAN_CSV.splitlines()

CSV_VARIANTS = {
    "semicolons_and_decimal_commas": TABLE.to_csv(index=False, sep=";", decimal=","),
    "tabs": TABLE.to_csv(index=False, sep="\t"),
    "byte_order_mark": CLEAN_CSV.encode("utf-8-sig"),
    "utf_16": CLEAN_CSV.encode("utf-16"),
    "crlf_and_cp1252": CLEAN_CSV.replace("\n", "\r\n").encode("cp1252"),
    "decomposed_accents": unicodedata.normalize("NFD", CLEAN_CSV),
    "title_rows": f"Penguins of 2024\nSource: station, north\n\n{CLEAN_CSV}",
    "empty_rows": "\n,,,\n".join(LINES),
    "trailing_separator": ",\n".join([*LINES, ""]),
    "spaces_around_separator": CLEAN_CSV.replace(",", " , "),
    "upper_case_header": "\n".join([LINES[0].upper(), *LINES[1:]]),
    "na_marker": TABLE.to_csv(index=False, na_rep="NA"),
    "question_mark_marker": TABLE.to_csv(index=False, na_rep="?"),
    "pandas_index": TABLE.to_csv(),
    "repeated_header": "\n".join([*LINES[:30], LINES[0], *LINES[30:]]),
    "partial_trailing_separator": "\n".join([*LINES[:30], *(f"{line}," for line in LINES[30:])]),
    "quotes_after_spaces": "\n".join(
        ", ".join(f'"{cell}"' for cell in line.split(",")) for line in LINES
    ),
    "spreadsheet_error_codes": TABLE.to_csv(index=False, na_rep="#DIV/0!"),
}


def read_file(path, **settings):
    return read_source({"name": "table", "path": Path(path), "target": "species"} | settings)


def read_content(content, path="table.csv", **settings):
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_file(path, **settings)


def read_labels(labels, **settings):
    frame = TABLE[["length"]].assign(species=np.resize(labels, 60))
    return read_content(frame.to_csv(index=False), **settings)


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_matches_clean_csv(variant):
    assert read_content(CSV_VARIANTS[variant]).digest == read_content(CLEAN_CSV).digest


def test_parquet_and_excel_match_csv():
    TABLE.to_parquet("table.parquet")
    TABLE.to_excel("table.xlsx", index=False, startrow=2)
    digests = {read_file(f"table.{suffix}").digest for suffix in ("parquet", "xlsx")}
    assert digests == {read_content(CLEAN_CSV).digest}


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        pytest.param(
            CLEAN_CSV + "4o.1,3000,Biscoe,Gentoo\n",
            "row 62, column 'length': '4o.1' is not a number",
            id="invalid_number",
        ),
        pytest.param(CLEAN_CSV + "40.1,3000\n", "row 62 has 2 cells", id="short_row"),
        pytest.param(
            CLEAN_CSV.replace("mass", "Length"), "two columns called", id="duplicate_column"
        ),
        pytest.param(
            CLEAN_CSV.replace("species", "specie"), "Did you mean 'specie'", id="unknown_target"
        ),
        pytest.param(
            CLEAN_CSV + f"{TABLE['length'].sum():.1f},,,Total\n",
            "row 62.*Remove the row of totals",
            id="totals_row",
        ),
        pytest.param(
            TABLE.assign(mass=TABLE["length"].astype(str) + " g").to_csv(),
            "number with a unit",
            id="unit_suffix",
        ),
        pytest.param(LINES[0], "no rows", id="header_only"),
        pytest.param("", "is empty", id="empty_file"),
        pytest.param(
            "a;species\n" + "1.234;x\n2.345;y\n" * 9,
            "row 2, column 'a': '1.234' can mean",
            id="ambiguous_decimal_mark",
        ),
        pytest.param(
            ",".join(map("c{}".format, range(10_001))) + ",species\n",
            "the limit is 10,000",
            id="too_many_columns",
        ),
    ],
)
def test_invalid_table_raises_error_with_cause(content, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_content(content)


def test_summary_lists_excluded_columns_with_reasons():
    texts = [f"seen by the old hut on day {day}" for day in range(60)]
    frame = TABLE.assign(id=range(60), site="A", note=texts)
    summary = "\n".join(read_content(frame.to_csv(index=False), drop="mass").format_summary())
    for expected_text in (
        "classification of species",
        "id (id)",
        "site (constant)",
        "Text: note",
        "mass (not chosen)",
    ):
        assert expected_text in summary


def test_task_is_inferred_unless_overridden():
    content = TABLE.assign(species=rng.choice([1, 3, 7], 60)).to_csv(index=False)
    assert read_content(content).targets.classes == [1, 3, 7]
    assert read_content(content, task="regression").targets.classes is None
    assert read_content(content, target=["length", "mass"]).targets.values.shape == (60, 2)


def test_gzip_file_and_parquet_directory_match_csv():
    Path("shards").mkdir()
    for start in (0, 30):
        TABLE[start : start + 30].to_parquet(f"shards/{start}.parquet")
    gzip_source = read_content(gzip.compress(CLEAN_CSV.encode("utf-16")), "table.csv.gz")
    assert gzip_source.digest == read_file("shards").digest == read_content(CLEAN_CSV).digest


def test_truncated_gzip_file_is_rejected():
    with pytest.raises(InputError, match="cannot be read"):
        read_content(gzip.compress(CLEAN_CSV.encode())[:-40], "table.csv.gz")


@pytest.fixture
def typed_parquet_source():
    """Source from a Parquet file with duration, binary and large integer columns."""
    user_ids = 2**60 + np.arange(60) % 12
    durations = pd.to_timedelta(TABLE["length"], "s")
    TABLE.assign(wait=durations, photo=b"\xff\xd8", user=user_ids).to_parquet("table.parquet")
    return read_file("table.parquet", group="user")


def test_parquet_durations_are_read_as_seconds(typed_parquet_source):
    assert typed_parquet_source.inputs.numbers[:, 2] == pytest.approx(TABLE["length"])


def test_parquet_binary_column_is_excluded(typed_parquet_source):
    assert "photo (bytes or lists)" in "".join(typed_parquet_source.notes)


def test_group_ids_beyond_float64_precision_remain_distinct(typed_parquet_source):
    assert len(set(typed_parquet_source.groups)) == 12


@pytest.mark.parametrize("separator", ",\t", ids=["comma", "tab"])
@pytest.mark.parametrize("columns", [["island", "species"], list(TABLE)], ids=["narrow", "wide"])
@pytest.mark.parametrize(
    "later_cell_template",
    ["{}", '"{}', '{}"'],
    ids=["no_later_quote", "later_leading_quote", "later_trailing_quote"],
)
@pytest.mark.parametrize("column_index", [0, -1], ids=["first_column", "last_column"])
def test_unclosed_quote_is_rejected(separator, columns, later_cell_template, column_index):
    rows = [columns, *TABLE[columns].astype(object).fillna("").map(str).to_numpy().tolist()]
    rows[10][column_index] = f'"{rows[10][column_index]}'
    rows[20][column_index] = later_cell_template.format(rows[20][column_index])
    with pytest.raises(InputError, match="row 11"):
        read_content("".join(separator.join(row) + "\n" for row in rows))


def test_quoted_cell_preserves_newlines_and_commas():
    texts = [f"Dear {index}\nthanks, Ann" for index in range(60)]
    pd.DataFrame({"species": TABLE["species"], "note": texts}).to_csv("table.csv", index=False)
    source = read_source({"name": "text", "path": "table.csv", "target": "species"})
    assert source.inputs.texts == texts
    assert source.media.names[1] == "table.csv, row 4"


def test_summary_counts_empty_rows():
    assert "Left out: 2 rows" in "".join(read_content(CLEAN_CSV + ",,,\n,,,\n").format_summary())


@pytest.mark.parametrize(
    "labels",
    [
        pytest.param(["AS", "EU", "NA"], id="na_among_region_codes"),
        pytest.param(["+", "-"], id="signs"),
        pytest.param(["+", "-", "0"], id="signs_and_zero"),
        pytest.param(["4.1", "4.10"], id="equal_as_floats"),
        pytest.param(["007", "07", "7"], id="leading_zeros"),
        pytest.param(["12345678901234567890", "12345678901234567891"], id="beyond_int64"),
        pytest.param([9007199254740992, 9007199254740993], id="beyond_float64_precision"),
        pytest.param([">50K", "≤50K"], id="comparison_symbols"),
        pytest.param([-1, 1], id="negative_integer"),
    ],
)
def test_class_labels_are_preserved(labels):
    assert read_labels(labels).targets.classes == labels


@pytest.mark.parametrize(
    ("labels", "marker"),
    [
        pytest.param(["cat", "dog", "NA"], "NA", id="na"),
        pytest.param(["cat", "dog", "-"], "-", id="dash"),
        pytest.param([0, 1, -1, -1, -1], -1, id="minus_one_majority"),
        pytest.param([0, 1, 0, 1, -1], -1, id="minus_one_minority"),
    ],
)
def test_ambiguous_missing_marker_requires_no_label_setting(labels, marker):
    with pytest.raises(InputError, match=r"data.no_label"):
        read_labels(labels)
    assert marker in read_labels(labels, no_label=[]).targets.classes
    assert read_labels(labels, no_label=[marker]).targets.classes == labels[:2]


def test_na_is_missing_label_if_numeric_column_also_uses_it():
    content = TABLE.assign(species=TABLE["species"][:40]).to_csv(index=False, na_rep="NA")
    source = read_content(content)
    assert source.label_mask.sum() == 40
    assert "Read as no label in species: na" in source.notes


def test_notes_list_merged_spellings():
    assert "Read as the same in species: a = A" in read_labels(["a", "a", "A", "b"]).notes


def test_column_roles_are_inferred_from_values():
    extra_columns = {
        "Body Mass Index": TABLE["length"],
        "checked": np.resize(["yes", None], 60),
        "indicator": np.resize([1, None], 60),
        "percent": np.resize(["0%", "0%", "1 - 10%", "100%"], 60),
        "height": np.resize(["5'10", "6'1", "5'9"], 60),
        "price": [f"{euros}.5 €" for euros in range(60)],
        "region": np.resize(["EU", "NA", None], 60),
    }
    inputs = read_content(TABLE.assign(**extra_columns).to_csv(index=False)).inputs
    assert inputs.columns[3:] == list(extra_columns)
    expected_categorical = ["island", "checked", "indicator", "percent", "height", "region"]
    assert list(inputs.categories) == expected_categorical
    assert inputs.categories["region"] == ["eu", "na"]


def test_error_lists_all_columns_with_invalid_numbers():
    with pytest.raises(InputError, match=r"'length': 'x'.*'mass': 'y'"):
        read_content(CLEAN_CSV + "x,y,Biscoe,Gentoo\n")


@pytest.fixture
def workbook():
    """Workbook with a title row, merged cells, percentages and an error code."""
    workbook = openpyxl.Workbook()
    sheet = workbook.active
    sheet.append(["A title"])
    sheet.merge_cells("A1:C1")
    sheet.append(["site", "rate", "species"])
    for index in range(30):
        rate = "#DIV/0!" if index == 5 else 0.57 + index / 200
        sheet.append([f"site {index}", rate, "ab"[index % 2]])
        sheet.cell(index + 3, 2).number_format = "0.0%"
    for row_number in range(3, 33, 3):
        sheet.merge_cells(f"A{row_number}:A{row_number + 2}")
    return workbook


def test_workbook_cells_are_read_as_displayed(workbook):
    workbook.save("table.xlsx")
    source = read_file("table.xlsx", group="site")
    assert np.bincount(source.groups).tolist() == [3] * 10
    assert source.inputs.numbers[[0, 1, 5], 0] == pytest.approx([57, 57.5, np.nan], nan_ok=True)


def test_workbook_formula_without_cached_value_is_rejected(workbook):
    workbook.active["B9"] = "=B8*2"
    workbook.save("table.xlsx")
    with pytest.raises(InputError, match="B9 has a formula but no value"):
        read_file("table.xlsx")


def test_identical_validation_and_test_paths_are_rejected():
    Path("holdout.csv").write_text(CLEAN_CSV)
    with pytest.raises(InputError, match=r"data.val_path and data.test_path are the same file"):
        read_content(CLEAN_CSV, val_path="holdout.csv", test_path="./holdout.csv")


def test_boolean_literals_and_digits_are_merged():
    booleans = np.resize(["True", "False", "False"], 60)
    expected = read_content(TABLE.assign(flag=booleans, species=booleans).to_csv(index=False))
    booleans[3:] = np.resize(["1", "0", "0"], 57)
    actual = read_content(TABLE.assign(flag=booleans, species=booleans).to_csv(index=False))
    assert actual.digest == expected.digest
    assert actual.targets.classes == ["False", "True"]
