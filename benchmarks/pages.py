"""Keeping results as they arrive, and writing tables of them."""

import json
from pathlib import Path

RESULTS = Path(__file__).parent / "results"


def table(header, rows):
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def write_page(name, *parts):
    (RESULTS / name).write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def append_trial(path, trial):
    path.parent.mkdir(exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(trial) + "\n")


def read_trials(path):
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return [json.loads(line) for line in lines]
