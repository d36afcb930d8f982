"""Measure probabilities, `unknown` and growing a model, on photos that no run has seen.

python -m benchmarks.calibration NAME=DATA NAME=DATA... [--write]

Each draw picks classes and training photos at random. A set's "other subjects" are the other sets' photos.
Trials are kept as they end, and the same command goes on where it stopped.
"""

import csv
import random
import tempfile
from collections import defaultdict
from contextlib import nullcontext
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Annotated
from unittest.mock import patch

import torch
import typer

from benchmarks.cases import describe_machine
from benchmarks.pages import TRIALS, Write, append_trial, mean_and_deviation, read_trials, show_page, table
from fgvc_layers.workflow import predict, train
from fgvc_layers.workflow.data.datasets import open_dataset
from fgvc_layers.workflow.data.splits import given_splits
from fgvc_layers.workflow.inference import FeatureReader

FEATURES = TRIALS / "features.pt"
KINDS = ("frozen, 2", "frozen, 10", "growing, 10", "fine-tuned, 2", "fine-tuned, 10")
_TUNED_CLASSES, _TUNED_TEST_PHOTOS, _TUNED_STRANGERS = 6, 20, 20


def with_cached_features(cache):
    """Have every frozen run of the default model take each photo's features once."""
    read = FeatureReader.__iter__

    def cached(reader):
        keys = {path: f"{reader.model.pretrained_cfg['architecture']} {path}" for path in reader.photos}
        if missing := [path for path in reader.photos if keys[path] not in cache]:
            for rows, features in read(FeatureReader(reader.model, missing, reader.precision)):
                cache.update(zip((keys[missing[row]] for row in rows), features.cpu(), strict=True))
        features = torch.stack([cache[keys[path]] for path in reader.photos])
        yield list(range(len(features))), features.to(next(reader.model.parameters()))

    return patch.object(FeatureReader, "__iter__", cached)


def draw(samples, classes, count, rng):
    by_class = [[sample for sample in samples if sample.label == name] for name in classes]
    return [sample for found in by_class for sample in rng.sample(found, min(count, len(found)))]


def trained(samples, out, **settings):
    with out.with_suffix(".csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *(sample[:2] for sample in samples)])
    return train(out.with_suffix(".csv"), out, **settings)[-1]


def judged(run, *sets):
    """For each set of photos, the per cent that are right, their mean probability, and those unknown."""
    results = iter(predict(run, [sample.path for samples in sets for sample in samples]))
    for samples in sets:
        rows = [
            (r.label == s.label, r.probability, r.unknown) for s, r in zip(samples, results, strict=False)
        ]
        yield [100 * mean(column) for column in zip(*rows, strict=True)]


def run_trial(kind, splits, others, seed, folder):
    rng, (stage, shots) = random.Random(seed), kind.split(", ")
    names = rng.sample(every := sorted({sample.label for sample in splits[0]}), len(every))
    known, unseen = names[len(names) // 4 :], names[: len(names) // 4]
    settings, most, strangers = {"epochs": 0, "seed": seed}, 1000, 200
    if stage == "fine-tuned":  # small enough for two cores
        known, settings = known[:_TUNED_CLASSES], {"method": "plain", "seed": seed}
        most, strangers = _TUNED_TEST_PHOTOS, _TUNED_STRANGERS
    photos, test = draw(splits[0], known, int(shots), rng), draw(splits[1], known, most, rng)
    alike, last = draw(splits[1], unseen, most, rng), trained(photos, folder / "run", **settings)
    if stage == "growing":
        added = draw(splits[0], unseen, int(shots), rng)
        trained(added, folder / "grown", init=folder / "run", seed=seed)
        trained(photos + added, folder / "whole", **settings)
        found = {"old, before": next(judged(folder / "run", test))[0]}
        for run, title in (("grown", "after"), ("whole", "fitted on all")):
            old, new = judged(folder / run, test, alike)
            found |= {f"old, {title}": old[0], f"new, {title}": new[0]}
        return found
    samples = [rng.sample(pool, min(strangers, len(pool))) for pool in (alike, others)]
    (top1, confidence, alarms), (*_, caught), (*_, foreign) = judged(folder / "run", test, *samples)
    found = {"top-1": top1, "confidence": confidence, "gap": confidence - top1, "unknown: known": alarms}
    found |= {"unknown: look-alikes": caught, "unknown: other subjects": foreign}
    return found | ({"epoch saved": last["epoch"]} if stage == "fine-tuned" else {})


def page_of(trials):
    grouped = defaultdict(lambda: defaultdict(list))
    for trial in sorted(trials, key=lambda trial: KINDS.index(trial["kind"])):
        grouped[trial["kind"]][trial["data"]].append(trial["found"])
    for kind, sets in grouped.items():
        keys, rows = list(next(iter(sets.values()))[0]), []
        for name, draws in sets.items():
            columns = ([found[key] for found in draws] for key in keys)
            cells = map(mean_and_deviation, columns)
            rows.append([name, str(len(draws)), *cells])
        yield f"## {kind.capitalize()} photos a class\n\n{table(['set', 'draws', *keys], rows)}"


def main(
    sets: Annotated[list[str], typer.Argument(metavar="NAME=DATA...")],
    only: Annotated[str, typer.Option(help=f"Run those of {KINDS} that hold this text.")] = "",
    draws: int = 3,
    results: Path = TRIALS / "calibration.jsonl",
    write: Write = False,
):
    pairs = (entry.split("=", 1) for entry in sets)
    splits = {name: given_splits(open_dataset(Path(data).resolve())) for name, data in pairs}
    cache = torch.load(FEATURES) if FEATURES.exists() else {}
    for seed, kind, name in product(range(draws), [kind for kind in KINDS if only in kind], splits):
        key = {"data": name, "kind": kind, "seed": seed}
        if any(key.items() <= trial.items() for trial in read_trials(results)):
            continue
        others, size = [s for other in splits if other != name for s in splits[other][1]], len(cache)
        with (
            tempfile.TemporaryDirectory() as folder,
            nullcontext() if "tuned" in kind else with_cached_features(cache),
        ):
            found = run_trial(kind, splits[name], others, seed, Path(folder))
        append_trial(results, key | {"found": found, "machine": describe_machine()})
        if len(cache) > size:
            torch.save(cache, FEATURES)
    trials = read_trials(results)
    machines = " / ".join(sorted({trial["machine"] for trial in trials}))
    note = f"Per cent, as the mean ± the standard deviation. docs/accuracy.md has the method.\n{machines}."
    show_page(
        "calibration.md", "# Probabilities, unknown photos and growing", note, *page_of(trials), write=write
    )


if __name__ == "__main__":
    typer.run(main)
