import csv
import io
import json
import logging
import re
import shutil
import sys
from contextlib import redirect_stderr, redirect_stdout

import numpy as np
import pytest

from fgvc_layers import load, save, workflow
from fgvc_layers.cli import main
from tests import tiny

TINY = ("--backbone", "test_resnet", "--img-size", 64, "--epochs", 0, "--set", "pretrained_backbone=false")


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run a command; return its exit status, or the message that it exits with, and its output."""
    for name in ("handlers", "propagate"):
        log = logging.getLogger("fgvc_layers")
        monkeypatch.setattr(log, name, getattr(log, name))

    def call(*args):
        monkeypatch.setattr(sys, "argv", ["fgvc-layers", *map(str, args)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code or 0, capsys.readouterr().out

    return call


def test_train_passes_on_flags_and_settings(cli, photos, tmp_path):
    flags = "--method pmg --backbone test_resnet --img-size 32 --epochs 1 --batch-size 8 --seed 3"
    settings = "--set pretrained_backbone=False --set schedule=joint --set stages=[2,3] --set feature-dim=8"
    assert cli("train", photos, "--out", tmp_path, *flags.split(), *settings.split())[0] == 0
    assert (load(tmp_path).num_stages, load(tmp_path).feature_dim) == (2, 8)
    saved = json.loads((tmp_path / "run.json").read_text())["settings"]
    assert (saved["schedule"], saved["seed"], saved["batch_size"]) == ("joint", 3, 8)


def test_predict(cli, run, photos, tmp_path):
    path = shutil.copy(photos / "red" / "0.png", tmp_path / "[b]赤\x1b[2J.png")
    status, text = cli("predict", run, tmp_path, photos / "blue", "--json")
    rows = [json.loads(line) for line in text.splitlines()]
    assert (status, rows[0]["path"]) == (0, str(path))
    assert [row["label"] for row in rows] == ["red"] + ["blue"] * 10
    assert 0.5 < rows[0]["probability"] <= 1
    assert {type(row["unknown"]) for row in rows} == {bool}
    assert re.fullmatch(
        r".*\[b]赤\\x1b\[2J.png(: unknown.*)?\n +[\d.]+%  red\n", cli("predict", run, path, "--top-k", 1)[1]
    )


def test_evaluate_explain_and_export(cli, run, photos, tmp_path):
    lines = cli("evaluate", run, photos)[1].splitlines()
    assert lines[0] == "6 photos (held-out) in 6 groups"
    for line, title in zip(lines[1:], ("top-1", "top-5", "mean per class"), strict=False):
        assert re.fullmatch(rf"{title} +100.0% \(95% interval 61 to 100\)", line)
    assert "mean precision 100.0%, mean F1 100.0%" in lines
    assert re.fullmatch(r" +2 +100.0% +34 to 100 +100.0% +100.0%  red", lines[-1])
    assert json.loads(cli("evaluate", run, photos, "--json")[1])["top1"] == 100
    assert ": red (" in cli("explain", run, photos / "red" / "0.png", "--out", tmp_path / "why.png")[1]
    assert cli("export", run, "--out", tmp_path / "model.pt2")[0] == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.pt2", "why.png"]


def test_train_finds_a_folder_and_says_what_it_will_do(cli, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fgvc_layers.workflow.progress._SECONDS_BETWEEN_LINES", 1e-9)
    with redirect_stderr(io.StringIO()) as log:
        for _ in range(2):
            assert cli("train", photos, *TINY)[0] == 0
    assert sorted(path.name for path in (tmp_path / "runs").iterdir()) == [
        f"{photos.name}-{n}" for n in (1, 2)
    ]
    lines = (
        r"(?s)(checking photos: [^\n]*\n)*a typical subject covers [^\n]*\nplain on test_resnet.*into runs"
    )
    lines += r".*taking features: \d+%.*saved epoch 0"
    assert re.match(lines, log.getvalue())
    assert re.search(
        r"saved .*runs.*top-1 [\d.]+% \(95% interval.*\nnext: fgvc-layers predict", log.getvalue()
    )
    assert "3 classes: blue, green, red" in log.getvalue()
    assert "\r" not in log.getvalue()


def test_any_class_name_stays_text_on_any_console(cli, photos, tmp_path):
    save(tiny.build("plain", num_classes=1), tmp_path / "model", ["鶯\x1b[2J"])
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as console:
        assert cli("predict", tmp_path / "model", photos / "red" / "0.png")[0] == 0
        console.seek(0)
        assert console.read().endswith("100.0%  \\u9daf\\x1b[2J\n")
    (tmp_path / "data" / "a\x1b[2J").mkdir(parents=True)
    assert "a\\x1b[2J is empty" in cli("train", tmp_path / "data")[0]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train nowhere", "no such data folder or CSV: nowhere"),
        ("train {photos} --resume", "needs the run's folder"),
        ("train {photos} --columns species", "--columns takes pairs"),
        ("predict {run} {photos} --csv {photos} --overwrite", "not a folder"),
        ("embed {run} {photos}", "Missing option '--out'"),
        ("predict {run} {photos} --csv {run}/config.json", "would overwrite"),
        ("train {photos} --out out --epochs many", "Invalid value for '--epochs'"),
        ("train {photos} --out out --method vit", "method must be one of"),
        ("train {photos} --out out --backbone resnet19", "no such backbone"),
        ("train {photos} --out out --set k", "NAME=VALUE"),
        ("train {photos} --out out --set head_lr=fast", "head_lr must be"),
        ("train {photos} --out {run}", "already holds a run"),
        ("predict {photos} {photos}", "not a saved model"),
        ("predict {run} {run}/config.json", "cannot read"),
        ("predict {run} {photos} --batch-size 0", "batch_size must be at least 1"),
        ("explain {run} {photos} --out why.txt", "suffix"),
        ("export {run} --out model.h5", "suffix"),
    ],
)
def test_bad_input_gets_one_line(cli, command, message, run, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, _ = cli(*(word.format(run=run, photos=photos) for word in command.split()))
    assert re.fullmatch(f"error: .*{re.escape(message)}.*", status)
    assert list(tmp_path.iterdir()) == []


def test_traceback_lets_the_error_through(cli, monkeypatch):
    monkeypatch.setattr(workflow, "export", lambda *_, **__: len(5))
    assert cli("export", "run", "--out", "a.onnx")[0].startswith("error: object of type 'int'")
    with pytest.raises(TypeError, match="object of type 'int'"):
        cli("export", "run", "--traceback", "--out", "a.onnx")


def test_each_heads_accuracy_has_an_interval(cli, photos, tmp_path):
    save(tiny.build("pmg", num_classes=3), tmp_path, list(tiny.COLOURS))
    assert (
        len(re.findall(r"head +[\d.]+% \(95% interval \d+ to \d+\)", cli("evaluate", tmp_path, photos)[1]))
        == 4
    )


def test_the_demo_prints_its_accuracy_with_an_interval(cli, tmp_path, monkeypatch):
    demo = sys.modules["fgvc_layers.workflow.demo"]
    offline = tiny.settings("transifc") | {"epochs": 0}
    monkeypatch.setattr(demo, "train", lambda *args, **options: workflow.train(*args, **options | offline))
    monkeypatch.setattr(demo, "_PHOTOS_PER_CLASS", {"train": 3, "val": 2})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fgvc-demo").mkdir()
    assert re.match(r"held-out accuracy: \d+\.\d% \(95% interval \d+ to \d+\)\n", cli("demo")[1])
    assert (tmp_path / "fgvc-demo-2" / "explanation.png").is_file()


@pytest.mark.parametrize(
    "command",
    [
        "predict {run} {photos}/red --csv a.csv",
        "evaluate {run} {photos} --csv a.csv",
        "embed {run} {photos}/red --out a.npz",
        "explain {run} {photos}/red/0.png --out a.png",
        "export {run} --out a.pt2",
    ],
)
def test_no_file_is_replaced_without_overwrite(cli, command, run, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = [word.format(run=run, photos=photos) for word in command.split()]
    (out := tmp_path / words[-1]).write_text("mine")
    assert "--overwrite" in cli(*words)[0]
    assert out.read_text() == "mine"
    assert cli(*words, "--overwrite")[0] == 0
    assert out.read_bytes() != b"mine"
    assert "--overwrite" in cli(*words)[0]  # not even its own earlier result
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize(
    ("command", "flag", "name"), [("predict", "--csv", "a.csv"), ("embed", "--out", "a.npz")]
)
def test_damaged_files_lose_no_other_result(cli, command, flag, name, run, photos, tmp_path):
    card, out = shutil.copytree(photos / "red", tmp_path / "card"), tmp_path / name
    (card / "3 cut.jpg").write_bytes(tiny.write(tiny.scene(0), tmp_path / "whole.jpg").read_bytes()[:-300])
    (card / "empty.jpg").touch()
    assert cli(command, run, card / "empty.jpg", flag, out)[0].startswith("error: cannot read")
    assert not out.exists()
    with redirect_stderr(io.StringIO()) as log:
        assert cli(command, run, card, flag, out)[0] == 1
    assert re.findall(r"skipped.*card/(.*jpg)", log.getvalue()) == ["3 cut.jpg", "empty.jpg"]
    if command == "embed":
        with np.load(out) as arrays:
            paths = arrays["paths"].tolist()
            assert len(arrays["features"]) == 10
            assert arrays["features"].any(1).all()
    else:
        paths = [row["path"] for row in csv.DictReader(out.read_text().splitlines())]
    assert paths == [str(card / f"{n}.png") for n in range(10)]


def test_results_in_another_folder_read_back_under_any_headers(cli, run, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(photos, "card")
    table = tmp_path / "results" / "labels.csv"
    assert cli("predict", run, "card", "--csv", "results/labels.csv")[0] == 0
    assert cli("train", "results/labels.csv", "--out", "first", *TINY)[0] == 0
    table.write_text(table.read_text().replace("path,label", "file_name,species"))
    columns = ("--columns", "path=file_name, label=species")
    assert "--columns" in cli("train", table, "--out", "second", *TINY)[0]
    assert cli("train", table, "--out", "second", *TINY, *columns)[0] == 0
    assert load("first").pretrained_cfg["label_names"] == load("second").pretrained_cfg["label_names"]
    assert json.loads(cli("evaluate", run, table, "--split", "all", "--json", *columns)[1])["photos"] == 30
