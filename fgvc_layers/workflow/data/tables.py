"""CSV files: labels as spreadsheets save them, and results that spreadsheets leave as text."""

import csv
import io
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fgvc_layers.workflow.data.samples import Sample, Splits, spelling_key, split_named_by
from fgvc_layers.workflow.outputs import writing

_COLUMNS = ("path", "label", "group", "split")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# What a spreadsheet would run as a formula, or turn into a number, a date or a truth value.
_NOT_TEXT = re.compile(
    rf"'*(\s*[=+\-@#].*|[\t\r\n].*|true|false|(?=.*\d)([\d\s.,:/%$()+-]|e|[ap]m|{_MONTH})+)", re.I | re.S
)
_SHOWN_AS_TYPED = re.compile(r"0|[1-9]\d{0,10}")


def read_table(path: Path) -> Splits:
    """Photos from a CSV with the columns `path` and `label`, and perhaps `group` and `split`."""
    splits: Splits = defaultdict(list)
    seen: dict[str, tuple[int, tuple[str, ...]]] = {}
    for number, row in _rows(path):
        where = f"{path}, row {number}"
        if empty := [name for name in ("path", "label") if not row[name]]:
            raise ValueError(f"{where}: the {empty[0]} is empty; fill it in, or remove the row")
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


def _rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Each filled row under the header, with its number as a spreadsheet shows it."""
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f'{path} is not UTF-8 text; save it as "CSV UTF-8"') from error
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = enumerate(([cell.strip() for cell in row] for row in reader), 1)
            headers = ([cell.lower() for cell in row] for _, row in rows)
            if not (header := next((row for row in headers if {"path", "label"} <= {*row}), None)):
                continue
            filled = [(number, row) for number, row in rows if any(row)]
        except csv.Error as error:
            raise ValueError(
                f"{path}, line {reader.line_num}: {error}; is a quotation mark left open?"
            ) from error
        if twice := [name for name in _COLUMNS if header.count(name) > 1]:
            raise ValueError(f"{path} has two columns named {twice[0]}; keep one")
        # A column that was left blank is no column.
        places = {name: header.index(name) for name in _COLUMNS if name in header}
        places = {
            n: i for n, i in places.items() if n != "split" or any(any(row[i : i + 1]) for _, row in filled)
        }
        for number, row in filled:
            cells = {name: _unescape("".join(row[place : place + 1])) for name, place in places.items()}
            if any(row[len(header) :]) or any("\n" in cell or "\r" in cell for cell in cells.values()):
                raise ValueError(
                    f"{path}, row {number}: the cells do not fit the header; put a value that holds "
                    f"{delimiter!r} in quotation marks, and close every one"
                )
            yield number, cells
        return
    raise ValueError(f"{path} needs a header with the columns path and label, got {text.strip()[:60]!r}")


def _find(folder: Path, written: str) -> Path | None:
    """The photo, whichever system wrote its path."""
    slashed = written.replace("\\", "/")
    spellings = (written, slashed, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD")))
    return next((photo for spelling in spellings if (photo := folder / spelling).is_file()), None)


@contextmanager
def writing_table(path: Path, header: Sequence[str], texts: Iterable[str]) -> Iterator[Callable[..., object]]:
    """Yield a function that writes a row. `texts` are all the names and paths that may come."""
    # Excel reads UTF-8 only after a byte-order mark, which other readers trip on.
    encoding = "utf-8" if all(text.isascii() for text in texts) else "utf-8-sig"
    with (
        writing(path) as partial,
        partial.open("w", encoding=encoding, errors="backslashreplace", newline="") as file,
    ):
        table = csv.writer(file)
        table.writerow(header)
        yield lambda *row: table.writerow(
            f"{c:.6f}" if isinstance(c, float) else _escape(str(c)) for c in row
        )


def _escape(text: str) -> str:
    return f"'{text}" if _NOT_TEXT.fullmatch(text) and not _SHOWN_AS_TYPED.fullmatch(text) else text


def _unescape(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _escape(cell[1:]) == cell else cell
