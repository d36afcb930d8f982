"""Keeping trials as they end, and writing tables of them."""

import json
from pathlib import Path
from statistics import mean, stdev
from typing import Annotated

import typer

RESULTS = Path(__file__).parent / "results"  # tracked, so written only with --write
TRIALS = Path(__file__).parents[1] / ".benchmarks"

Write = Annotated[bool, typer.Option("--write", help="Also update the tables in benchmarks/results.")]


def mean_and_deviation(values):
    return f"{mean(values):.1f}" + (f" ± {stdev(values):.1f}" if len(values) > 1 else "")


def table(header, rows):
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def show_page(name, *parts, write):
    page = "\n\n".join(parts) + "\n"
    print(page, end="")
    if write:
        (RESULTS / name).write_text(page, encoding="utf-8")


def append_trial(path, trial):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(trial) + "\n")


def read_trials(path):
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return [json.loads(line) for line in lines]


def publish_trials(name, trials, keys):
    """Add `trials` to a tracked file, each replacing any with the same `keys`, and return all of them."""
    merged = {tuple(map(trial.get, keys)): trial for trial in [*read_trials(RESULTS / name), *trials]}
    (RESULTS / name).write_text("".join(json.dumps(t) + "\n" for t in merged.values()), encoding="utf-8")
    return list(merged.values())
