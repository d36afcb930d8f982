"""CSV files: labels as spreadsheets save them, and results that spreadsheets leave as text."""

import csv
import io
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from fgvc_layers.layers.checks import check_choice
from fgvc_layers.workflow.data.files import StrPath
from fgvc_layers.workflow.data.samples import Sample, Splits, match_classes, spelling_key, split_named_by
from fgvc_layers.workflow.outputs import writing

_COLUMNS = ("path", "label", "group", "split")
_USUAL_HEADERS = {
    "path": r"(file|image|img|photo)?[ _]?(path|name|id)?",
    "label": r"(label|class|category|species|target)s?([ _]?(name|id))?",
}
_MISSING = ("NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL", "null")  # as R, Excel, pandas and SQL write it
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# What a spreadsheet would run as a formula, or turn into a number, a date or a truth value.
_NOT_TEXT = re.compile(
    rf"'*(\s*[=+\-@#].*|[\t\r\n].*|true|false|(?=.*\d)([\d\s.,:/%$()+-]|e|[ap]m|{_MONTH})+)", re.I | re.S
)
_SHOWN_AS_TYPED = re.compile(r"0|[1-9]\d{0,10}")


def read_table(path: Path, columns: Mapping[str, str]) -> Splits:
    """Photos from a CSV with the columns `path` and `label`, and perhaps `group` and `split`."""
    for name in columns:
        check_choice("each key of columns", name, _COLUMNS)
    headers = {name: re.escape(columns.get(name, name).strip()) for name in _COLUMNS}
    splits: Splits = defaultdict(list)
    seen: dict[str, tuple[int, tuple[str, ...]]] = {}
    for number, row in _rows(path, headers, required={"path", "label", *columns}):
        where = f"{path}, row {number}"
        if empty := [name for name in ("path", "label") if not row[name]]:
            raise ValueError(f"{where}: the {empty[0]} is empty or NA; fill it in, or remove the row")
        photo, group = _find(path.parent, row["path"]), spelling_key(row.get("group", ""))
        if photo is None:
            raise FileNotFoundError(
                f"{where}: no such photo: {row['path']} (paths start from the file's folder)"
            )
        split = split_named_by(row["split"]) if "split" in row else "all"
        if split is None:
            raise ValueError(f"{where}: split must be train, val or test, got {row['split']!r}")
        facts = (row["label"], group, split)
        first, before = seen.setdefault(os.path.normcase(os.path.abspath(photo)), (number, facts))  # noqa: PTH100
        for name, old, new in zip(_COLUMNS[1:], before, facts, strict=True):
            if old != new:
                raise ValueError(
                    f"{where}: {row['path']} has the {name} {new!r}, but {old!r} in row {first}; keep one"
                )
        if first == number:
            splits[split].append(Sample(photo, row["label"], group))
    return dict(splits)


def refuse_labels_beside(folder: Path, classes: list[str]) -> None:
    """Folders may be mere batches, whose labels stand in a table beside them."""
    for table in sorted([*folder.glob("[!.]*.[ct]sv"), *folder.glob("[!.]*/metadata.csv")]):
        labels = set()
        with suppress(ValueError):  # not a table of labels
            labels = {row["label"] for _, row in _rows(table, _USUAL_HEADERS, {"path", "label"})} - {""}
        are_class_ids = len(labels) == len(classes) and all(map(str.isdigit, labels))
        if labels and not are_class_ids and not match_classes(labels, classes):
            raise ValueError(
                f"{table} has labels such as {min(labels)!r}, but the folders are named like {classes[0]!r}; "
                "pass that file, with --columns to name its columns, or move it away"
            )


def _rows(path: Path, headers: Mapping[str, str], required: set[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each filled row's number in a spreadsheet, and its cells under the header that each pattern matches."""

    def columns_of(row: list[str]) -> dict[str, list[int]]:
        found = {
            name: [i for i, cell in enumerate(row) if cell and re.fullmatch(pattern, cell, re.I)]
            for name, pattern in headers.items()
        }
        return {name: indices for name, indices in found.items() if indices}

    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f'{path} is not UTF-8 text; save it as "CSV UTF-8"') from error
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = enumerate(([cell.strip() for cell in row] for row in reader), 1)
            if not (header := next((row for _, row in rows if required <= columns_of(row).keys()), None)):
                continue
            filled = [(number, row) for number, row in rows if any(row)]
        except csv.Error as error:
            raise ValueError(f"{path}, line {reader.line_num}: {error}; is a quote left open?") from error
        found = columns_of(header)
        if twice := [
            name
            for name, (i, *others) in found.items()
            if any(header[i].lower() == header[j].lower() for j in others)
        ]:
            raise ValueError(f"{path} has two columns named {twice[0]}; keep one")
        # A split column that was left blank is no column.
        indices = {
            n: i for n, (i, *_) in found.items() if n != "split" or any(_cell(row, i) for _, row in filled)
        }
        for number, row in filled:
            cells = {name: _cell(row, index) for name, index in indices.items()}
            if any(row[len(header) :]) or any("\n" in cell or "\r" in cell for cell in cells.values()):
                raise ValueError(
                    f"{path}, row {number}: the cells do not fit the header; put a value that holds "
                    f"{delimiter!r} in quotation marks, and close every one"
                )
            yield number, cells
        return
    wanted = " and ".join(pattern.replace("\\", "") for name, pattern in headers.items() if name in required)
    raise ValueError(
        f"{path} needs a header with the columns {wanted}, got {text.strip()[:60]!r}; "
        "name others with --columns path=NAME,label=NAME"
    )


def _cell(row: list[str], index: int) -> str:
    cell = "".join(row[index : index + 1])
    return "" if cell in _MISSING else cell[1:] if _escape(cell[1:]) == cell else cell


def _find(folder: Path, written: str) -> Path | None:
    """The photo, whichever system wrote its path."""
    slashed = written.replace("\\", "/")
    spellings = (written, slashed, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD")))
    return next((photo for spelling in spellings if (photo := folder / spelling).is_file()), None)


def write_table(
    out: StrPath, header: Sequence[str], rows: Sequence[Sequence[object]], overwrite: bool
) -> None:
    """Write a CSV that `read_table` reads back, and that a spreadsheet leaves as text."""
    folder = Path(out).parent.resolve()

    def text_of(cell: object) -> str:
        if isinstance(cell, Path) and not cell.is_absolute():  # a table's paths start from its own folder
            cell = cell.parent.resolve() / cell.name
            cell = cell.relative_to(folder, walk_up=True) if cell.anchor == folder.anchor else cell
        if isinstance(cell, (str, Path)):
            return _escape(str(cell))
        return "" if cell is None else f"{cell:.6f}" if isinstance(cell, float) else str(cell).lower()

    csv.writer(text := io.StringIO()).writerows([header, *(map(text_of, row) for row in rows)])
    # Excel reads UTF-8 only after a byte-order mark, which other readers trip on.
    encoding = "utf-8" if text.getvalue().isascii() else "utf-8-sig"
    with writing(out, overwrite) as partial:
        partial.write_bytes(text.getvalue().encode(encoding, "backslashreplace"))


def _escape(text: str) -> str:
    is_changed = text in _MISSING or (_NOT_TEXT.fullmatch(text) and not _SHOWN_AS_TYPED.fullmatch(text))
    return f"'{text}" if is_changed else text
