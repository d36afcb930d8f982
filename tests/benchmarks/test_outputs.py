"""What the benchmarks print and write. Nothing here judges a time."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import accuracy, backbones, pages, race

ROOT = Path(__file__).parents[2]


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path: path.read_bytes() for path in files}


def run_pytest(*arguments):
    command = [sys.executable, "-m", "pytest", "--benchmark-only", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


@pytest.fixture(autouse=True)
def outside_xdist(monkeypatch):
    """pytest-benchmark times nothing where this variable is set, and a subprocess would inherit it."""
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)


def test_one_row_prints_a_table_and_writes_json_and_changes_no_file(tmp_path):
    before, report = contents(ROOT / "benchmarks"), tmp_path / "rows.json"
    row = "test_ffa and cosine and 3x97x23 and ours and not compiled and not device"
    done = run_pytest("benchmarks", "-k", row, f"--benchmark-json={report}", "--benchmark-max-time=0.01")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "benchmark 'FFA, cosine: 3x97x23x23-fp32-NHWC, forward" in done.stdout
    assert "Median" in done.stdout
    (found,) = json.loads(report.read_text())["benchmarks"]
    assert found["options"]["max_time"] == 0.01
    assert found["extra_info"]["peak_bytes"] >= 3 * 30 * 97 * 4  # the tokens kept
    assert contents(ROOT / "benchmarks") == before


def test_an_interrupted_run_keeps_the_rows_that_ended(tmp_path):
    (tmp_path / "test_rows.py").write_text(
        "def test_ends(benchmark): benchmark(int)\n"
        "def interrupt(): raise KeyboardInterrupt\n"
        "def test_interrupted(benchmark): benchmark.pedantic(interrupt)\n"
    )
    report = tmp_path / "rows.json"
    done = run_pytest("-v", "-p", "benchmarks.conftest", tmp_path, f"--benchmark-json={report}")
    assert "test_ends PASSED 0.0" in done.stdout
    assert "Median" in done.stdout
    assert [row["name"] for row in json.loads(report.read_text())["benchmarks"]] == ["test_ends"]


@pytest.fixture
def results(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "RESULTS", shutil.copytree(pages.RESULTS, tmp_path / "results"))
    return pages.RESULTS


@pytest.mark.parametrize(("script", "cell"), [(accuracy, "| 12.3 |"), (race, "| 12.3 at 1 s |")])
def test_trials_reach_the_tracked_results_only_with_write(script, cell, results, tmp_path, capsys):
    name = script.__name__.removeprefix("benchmarks.")
    before, tracked = contents(results), pages.read_trials(results / f"{name}.jsonl")
    tracked[0] |= {"top1": 12.3, "curve": [[0, 12.3, 1]]}
    pages.append_trial(tmp_path / "trials.jsonl", tracked[0])

    script.main(results=tmp_path / "trials.jsonl")
    assert cell in capsys.readouterr().out
    assert contents(results) == before

    script.main(results=tmp_path / "trials.jsonl", write=True)
    assert pages.read_trials(results / f"{name}.jsonl") == tracked
    assert (results / f"{name}.md").read_text(encoding="utf-8") == capsys.readouterr().out


def test_the_backbone_table_is_written_only_with_write(results, monkeypatch, capsys):
    monkeypatch.setattr(backbones.timm, "list_modules", lambda: ["resnet"])
    before = contents(results)
    backbones.main()
    assert "1 of 1 families work" in capsys.readouterr().out
    assert contents(results) == before
    backbones.main(write=True)
    assert "1 of 1 families work" in (results / "backbones.md").read_text(encoding="utf-8")
