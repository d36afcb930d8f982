import csv

import pytest

from fgvc_layers.workflow import read_dataset
from fgvc_layers.workflow.data.tables import writing_table

CLEAN = "path,label,group,split\nin/a.jpg,Mésange,1,train\nin/b c.jpg,Crow,,train\nin/d.jpg,Crow,2,val\n"


def read(folder, text, encoding="utf-8"):
    (folder / "in").mkdir(exist_ok=True)
    for name in ("a", "b c", "d"):
        (folder / "in" / f"{name}.jpg").touch()
    (folder / "labels.csv").write_bytes(text.encode(encoding))
    found = read_dataset(folder / "labels.csv")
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
            for name in ("=1+1", "@x", "-a", "+a", "007", "1E5", "3-4", "Mar 1", "TRUE", "'=x")
        ),
        *((name, name) for name in ("001.Crow", "737", "A320", 'a,"b"', "鶯", "'Akiapola'au")),
    ],
)
def test_names_stay_text_in_a_spreadsheet_and_read_back(name, cell, tmp_path):
    (tmp_path / "a.jpg").touch()
    with writing_table(tmp_path / "out.csv", ["path", "label"], [name]) as write_row:
        write_row("a.jpg", name)
    assert list(csv.reader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines()))[1][1] == cell
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbf") != name.isascii()
    assert read_dataset(tmp_path / "out.csv")["all"][0].label == name
