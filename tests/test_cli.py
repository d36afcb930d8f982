import io
import json
import logging
import re
import shutil
import sys
from contextlib import redirect_stderr, redirect_stdout

import pytest

from fgvc_layers import load, save
from fgvc_layers.cli import main
from tests import tiny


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
    assert re.fullmatch(
        r".*\[b]赤\\x1b\[2J.png\n +[\d.]+%  red\n", cli("predict", run, path, "--top-k", 1)[1]
    )


def test_evaluate_explain_and_export(cli, run, photos, tmp_path):
    assert re.search(
        r"(?s)6 photos \(held-out\)\ntop-1 +100.0%.*\n +2 +100.0%  red", cli("evaluate", run, photos)[1]
    )
    assert json.loads(cli("evaluate", run, photos, "--json")[1])["top1"] == 100
    assert ": red (" in cli("explain", run, photos / "red" / "0.png", "--out", tmp_path / "why.png")[1]
    assert cli("export", run, "--out", tmp_path / "model.pt2")[0] == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.pt2", "why.png"]


def test_train_finds_a_folder_and_says_what_it_will_do(cli, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fgvc_layers.workflow.progress._SECONDS_BETWEEN_LINES", 1e-9)
    with redirect_stderr(io.StringIO()) as log:
        for _ in range(2):
            flags = "--backbone test_resnet --img-size 64 --epochs 0 --set pretrained_backbone=false"
            assert cli("train", photos, *flags.split())[0] == 0
    assert sorted(path.name for path in (tmp_path / "runs").iterdir()) == [
        f"{photos.name}-{n}" for n in (1, 2)
    ]
    lines = r"(?s)focus on test_resnet.*into runs.*a first model in about.*taking features: \d+%.*epoch 0/0"
    assert re.match(lines, log.getvalue())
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
        ("embed {run} {photos}", "Missing option '--out'"),
        ("predict {run} {photos} --csv {run}/config.json", "would overwrite"),
        ("train {photos} --out out --epochs many", "Invalid value for '--epochs'"),
        ("train {photos} --out out --method vit", "method must be one of"),
        ("train {photos} --out out --backbone resnet19", "timm model name"),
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


@pytest.mark.download
def test_the_demo_learns_and_explains(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fgvc-demo").mkdir()
    status, text = cli("demo")
    assert status == 0
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", text)[1]) >= 90
    assert (tmp_path / "fgvc-demo-2" / "explanation.png").is_file()
