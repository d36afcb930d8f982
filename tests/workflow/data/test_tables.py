import csv
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fgvc_layers.workflow.data.datasets import open_dataset
from fgvc_layers.workflow.data.tables import write_table

CLEAN = "path,label,group,split\nin/a.jpg,Mésange,1,train\nin/b c.jpg,Crow,,train\nin/d.jpg,Crow,2,val\n"


def read(folder, text, encoding="utf-8", columns=None):
    (folder / "in").mkdir(exist_ok=True)
    for name in ("a", "b c", "d"):
        (folder / "in" / f"{name}.jpg").touch()
    (folder / "labels.csv").write_bytes(text.encode(encoding))
    found = open_dataset(folder / "labels.csv", columns=columns).splits
    return {split: [(s.path.relative_to(folder).as_posix(), *s[1:]) for s in found[split]] for split in found}


RESAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "a BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac lines": CLEAN.replace("\n", "\r"),
    "letter case": CLEAN.replace("path,label", "Path,LABEL").replace("val", "Validation"),
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "a title": "sep=;\nBirds, 2026; all sites\n\n" + CLEAN.replace(",", ";"),
    "Windows paths": CLEAN.replace("in/", ".\\in\\"),
    "spaces and quotes": CLEAN.replace(",", ", ").replace("Crow", '"Crow"'),
    "more columns": "".join(f"x,{line},\n" for line in CLEAN.splitlines()),
    "NA for no group": CLEAN.replace(",,", ",NA,"),
    "a repeated row": CLEAN + "in/a.jpg,Mésange,1,train",
    "a decomposed accent": CLEAN.replace("é", "e\u0301"),
}


@pytest.mark.parametrize("form", RESAVED)
def test_gives_the_same_however_it_was_saved(form, tmp_path):
    assert read(tmp_path, RESAVED[form]) == {
        "train": [("in/a.jpg", "Mésange", "1"), ("in/b c.jpg", "Crow", "")],
        "val": [("in/d.jpg", "Crow", "2")],
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n" + CLEAN + "\nin/gone.jpg,Crow,,val", "row 7: no such photo: in/gone.jpg"),
        (CLEAN.replace("Mésange", " "), "row 2: the label is empty"),
        *((CLEAN.replace("Mésange", x), "row 2: the label is empty") for x in ("NA", "#N/A", "nan", "NULL")),
        (CLEAN + "./in/a.jpg,Crow,1,train", "row 5.*label 'Crow', but 'Mésange' in row 2"),
        (CLEAN + "in/a.jpg,Mésange,1,val", "row 5.*split 'val', but 'train' in row 2"),
        (CLEAN.replace(",val", ",later"), "row 4: split must be.*'later'"),
        (CLEAN.replace("Mésange", "Tit, blue"), "row 2: the cells do not fit"),
        (CLEAN.replace("Mésange", '"Tit'), "row 2.*close every one"),
        (CLEAN.replace("Mésange", "crow"), "'Crow' and 'crow'"),
        (CLEAN.replace("Mésange", "Crow\u200b"), r"'Crow' and 'Crow.u200b'"),
        (CLEAN.replace("label", "species"), "needs a header with the columns path and label"),
        (CLEAN.replace("group", "Label"), "two columns named label"),
        ("path,label\n", "lists no photos"),
    ],
)
def test_what_is_wrong_is_named_with_its_row(text, message, tmp_path):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        read(tmp_path, text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_not_guessed(encoding, tmp_path):
    with pytest.raises(ValueError, match="not UTF-8"):
        read(tmp_path, CLEAN, encoding)


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        *(
            (name, f"'{name}")
            for name in ("=1+1", "@x", "-a", "+a", "007", "1E5", "3-4", "Mar 1", "TRUE", "NA", "'=x")
        ),
        *((name, name) for name in ("001.Crow", "737", "A320", 'a,"b"', "鶯", "'Akiapola'au")),
    ],
)
def test_names_stay_text_in_a_spreadsheet_and_read_back(name, cell, tmp_path):
    (tmp_path / "a.jpg").touch()
    write_table(tmp_path / "out.csv", ["path", "label"], [("a.jpg", name)], overwrite=False)
    assert list(csv.reader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines()))[1][1] == cell
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbf") != name.isascii()
    assert open_dataset(tmp_path / "out.csv").splits["all"][0].label == name


def test_a_blank_split_column_is_no_split(tmp_path):
    assert list(read(tmp_path, CLEAN.replace("train", "NA").replace("val", ""))) == ["all"]


def test_columns_go_by_the_users_names(tmp_path):
    text = CLEAN.replace("path,label,group", "File Name,species (en),site")
    columns = {"path": "file name", "label": "species (en)", "group": "site"}
    assert read(tmp_path, text, columns=columns) == read(tmp_path, CLEAN)
    with pytest.raises(ValueError, match="needs a header with.*plot"):
        read(tmp_path, text, columns=columns | {"group": "plot"})
    with pytest.raises(ValueError, match="each key of columns.*'class'"):
        read(tmp_path, text, columns={"class": "site"})
    with pytest.raises(ValueError, match="columns are for a table"):
        open_dataset(tmp_path, columns=columns)


def test_a_column_that_is_named_for_one_role_loses_its_usual_one(tmp_path):
    found = read(tmp_path, "path,group\nin/a.jpg,Tits", columns={"label": "group"})
    assert found == {"all": [("in/a.jpg", "Tits", "")]}


@pytest.mark.parametrize("overwrite", [False, True])
def test_two_writers_leave_one_whole_result(overwrite, tmp_path, monkeypatch):
    both_are_writing = threading.Barrier(2, timeout=20)

    def write_in_step(path, content):
        with path.open("wb", buffering=0) as file:
            for part in (content[:50], content[50:]):
                file.write(part)
                both_are_writing.wait()

    monkeypatch.setattr(Path, "write_bytes", write_in_step)
    tables = [[["a"]] * 100, [["bb"]] * 40]
    with ThreadPoolExecutor(2) as threads:
        jobs = [threads.submit(write_table, tmp_path / "out.csv", ["x"], rows, overwrite) for rows in tables]
    assert {type(job.exception()) for job in jobs} <= {
        type(None),
        type(None) if overwrite else FileExistsError,
    }
    assert list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))[1:] in tables
    assert [path.name for path in tmp_path.iterdir()] == ["out.csv"]
