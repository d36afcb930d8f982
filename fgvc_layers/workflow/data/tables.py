"""CSV files: labels as spreadsheets save them, and results that spreadsheets leave as text."""

import csv
import io
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path, PureWindowsPath

from fgvc_layers.layers.checks import check_choice
from fgvc_layers.workflow.data.files import StrPath
from fgvc_layers.workflow.data.samples import Sample, Splits, match_classes, spelling_key, split_named_by
from fgvc_layers.workflow.outputs import writing

_COLUMNS = ("path", "label", "group", "split")
_USUAL_HEADERS = {
    "path": r"(file|image|img|photo)?[ _]?(path|name|id)?",
    "label": r"(label|class|category|species|target)s?([ _]?(name|id))?",
}
_MISSING = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null")  # from R, Excel, pandas, SQL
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
    taken = {header.strip().lower() for header in columns.values()}
    names = {name: name for name in _COLUMNS if name not in taken or name in _COLUMNS[:2]} | dict(columns)
    headers = {name: re.escape(header.strip()) for name, header in names.items()}
    rows = list(_rows(path, headers, required={"path", "label", *columns}))
    has_splits = any(row.get("split") for _, row in rows)
    splits: Splits = defaultdict(list)
    seen: dict[str, tuple[int, tuple[str, ...]]] = {}
    for number, row in rows:
        where, written = f"{path}, row {number}", row["path"]
        if empty := [name for name in ("path", "label") if not row[name]]:
            raise ValueError(f"{where}: the {empty[0]} is empty or NA; fill it in, or remove the row")
        if (photo := _find(path.parent, written)) is None:
            raise FileNotFoundError(f"{where}: no such photo: {written} (paths start from the CSV's folder)")
        if (split := split_named_by(row["split"]) if has_splits else "all") is None:
            raise ValueError(f"{where}: split must be train, val or test, got {row['split']!r}")
        facts = (row["label"], spelling_key(row.get("group", "")), split)
        first, before = seen.setdefault(os.path.normcase(os.path.abspath(photo)), (number, facts))  # noqa: PTH100
        for name, old, new in zip(_COLUMNS[1:], before, facts, strict=True):
            if old != new:
                raise ValueError(f"{where}: {written} has the {name} {new!r}, but {old!r} in row {first}")
        if first == number:
            splits[split].append(Sample(photo, *facts[:2]))
    return dict(splits)


def refuse_labels_beside(folder: Path, samples: list[Sample]) -> None:
    """Refuse folders that are mere batches: a table beside them sorts their photos into other classes."""
    folders_of = defaultdict(set)
    for sample in samples:
        folders_of[sample.path.stem].add(sample.label)
    for table in [*folder.glob("[!.]*.[ct]sv", case_sensitive=False), *folder.glob("[!.]*/metadata.csv")]:
        pairs = []  # a photo's label in the table, and its folder
        with suppress(ValueError, OSError):  # not a table of labels
            for _, row in _rows(table, _USUAL_HEADERS, {"path", "label"}):
                found = folders_of[(written := PureWindowsPath(row["path"])).stem]
                if row["label"] and len(found := found & set(written.parts) or found) == 1:
                    pairs.append((row["label"], *found))
        labels, classes = {label for label, _ in pairs}, sorted({name for _, name in pairs})
        is_renaming = len(set(pairs)) == len(labels) == len(classes)
        if 1 < len(labels) < len(pairs) and not is_renaming and not match_classes(labels, classes):
            clash = f"labels such as {min(labels)!r}, but the folders are named like {classes[0]!r}"
            raise ValueError(f"{table} has {clash}; pass that file, with --columns if needed, or move it")


def _rows(path: Path, headers: Mapping[str, str], required: set[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each filled row's number in a spreadsheet, and its cells under the header that each pattern matches."""

    def columns_of(row: list[str]) -> dict[str, int]:
        cells = product(headers.items(), enumerate(row))
        return {name: i for (name, pattern), (i, cell) in cells if cell and re.fullmatch(pattern, cell, re.I)}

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
        indices, titles = columns_of(header), [cell.lower() for cell in header]
        if twice := [titles[i] for i in indices.values() if titles.count(titles[i]) > 1]:
            raise ValueError(f"{path} has two columns named {twice[0]}; keep one")
        for number, row in filled:
            cells = {name: _cell(row, index) for name, index in indices.items()}
            if any(row[len(header) :]) or any("\n" in cell or "\r" in cell for cell in cells.values()):
                advice = f"put a value that holds {delimiter!r} in quotation marks, and close every one"
                raise ValueError(f"{path}, row {number}: the cells do not fit the header; {advice}")
            yield number, cells
        return
    wanted = " and ".join(pattern.replace("\\", "") for name, pattern in headers.items() if name in required)
    advice = "name others with --columns path=NAME,label=NAME"
    raise ValueError(f"{path} needs a header with the columns {wanted}, got {text.strip()[:60]!r}; {advice}")


def _cell(row: list[str], index: int) -> str:
    cell = "".join(row[index : index + 1])
    return "" if cell in _MISSING else cell[1:] if _escape(cell[1:]) == cell else cell


def _find(folder: Path, written: str) -> Path | None:
    """The photo, whichever system wrote its path."""
    slashed = written.replace("\\", "/")
    spellings = (written, slashed, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD")))
    return next((photo for spelling in spellings if (photo := folder / spelling).is_file()), None)


def write_table(out: StrPath, header: Sequence[str], rows: Sequence[Sequence], overwrite: bool) -> None:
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
