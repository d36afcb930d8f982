"""Race `train` against a tuned timm loop, from a folder of JPEGs to its accuracy.

python -m benchmarks.race NAME=DATA... [--write]

Each trial is added to .benchmarks/race.jsonl as it ends, and the same command goes on where it stopped.
"""

import logging
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer

from benchmarks import timm_loop
from benchmarks.cases import HALF, describe_machine
from benchmarks.pages import TRIALS, Write, append_trial, publish_trials, read_trials, show_page, table
from fgvc_layers.workflow import predict, train
from fgvc_layers.workflow.data.datasets import open_dataset
from fgvc_layers.workflow.data.splits import given_splits

RATES = (3e-7, 1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4)
OURS = {"no flags": {}, "--method plain": {"method": "plain"}}
_TUNING_SIDE, _PHOTOS_TIMED = 224, 256


def numbered_splits(data):
    dataset = open_dataset(data)
    return [[(s.path, dataset.classes.index(s.label)) for s in split] for split in given_splits(dataset)]


def photos_a_second(classify, samples):
    start = time.perf_counter()
    classify(samples[:_PHOTOS_TIMED])
    return len(samples[:_PHOTOS_TIMED]) / (time.perf_counter() - start)


def score_rate(data, rate):
    """The loop's top-1 on a fifth of the training split, having learned from the rest."""
    samples, _ = numbered_splits(data)
    torch.manual_seed(0)
    model = timm_loop.fine_tune([s for i, s in enumerate(samples) if i % 5], _TUNING_SIDE, rate, HALF)
    return {"top1": timm_loop.top1(model, samples[::5], _TUNING_SIDE, HALF)}


def best_rate(score):
    """Try three rates, and more beyond them while the best is the lowest or the highest."""
    low, high = 2, 4
    while True:
        best = max(range(low, high + 1), key=lambda index: score(RATES[index]))
        wider = max(min(low, best - 1), 0), min(max(high, best + 1), len(RATES) - 1)
        if wider == (low, high):
            return RATES[best]
        low, high = wider


def run_timm(data, seed, side, rate):
    start, (training, test) = time.perf_counter(), numbered_splits(data)
    torch.manual_seed(seed)
    model = timm_loop.fine_tune(training, side, rate, HALF)
    found = {"top1": timm_loop.top1(model, test, side, HALF), "seconds": time.perf_counter() - start}
    speed = photos_a_second(partial(timm_loop.guesses, model, side=side, half=HALF), test)
    return found | {"epoch": timm_loop.EPOCHS, "photos_a_second": speed}


class _GoalReachedError(Exception):
    pass


def run_ours(data, seed, settings, goal):
    """Train until a saved epoch reaches `goal`, or to the end."""
    with tempfile.TemporaryDirectory() as folder:
        start, found, log = time.perf_counter(), {}, logging.getLogger("fgvc_layers.workflow.train.stages")

        def watch(_):
            """`train` logs a line once it has saved an epoch."""
            for line in read_trials(Path(folder, "metrics.jsonl"))[-1:]:
                found.update(epoch=line["epoch"], top1=line["val_top1"], seconds=time.perf_counter() - start)
                if line["val_top1"] >= goal:
                    raise _GoalReachedError

        log.setLevel(logging.INFO)
        log.addFilter(watch)
        try:
            with suppress(_GoalReachedError):
                train(data, folder, seed=seed, **settings)
        finally:
            log.removeFilter(watch)
            log.setLevel(logging.NOTSET)
        speed = photos_a_second(partial(predict, folder), [path for path, _ in numbered_splits(data)[1]])
    return found | {"photos_a_second": speed}


def page_of(trials):
    header = ["trainer", "seed", "epoch", "top-1", "seconds", "vs the loop", "photos a second, predicting"]
    for name in dict.fromkeys(trial["data"] for trial in trials):
        own, rows = [trial for trial in trials if trial["data"] == name], []
        loops = {(t["seed"], t["side"]): t for t in own if t["kind"] == "timm"}
        for t in (t for t in own if t["kind"] != "tuning"):
            loop, ratio = loops[t["seed"], t["side"]], ""
            trainer = f"timm loop, {t['side']} px, rate {t['rate']:g}" if t is loop else t["kind"]
            if t is not loop:
                is_reached = t["top1"] >= loop["top1"]
                ratio = f"**{loop['seconds'] / t['seconds']:.1f}x**" if is_reached else "not reached"
            figures = [f"{t['top1']:.1f}", f"{t['seconds']:.0f}", ratio, f"{t['photos_a_second']:.1f}"]
            rows.append([trainer, str(t["seed"]), str(t["epoch"]), *figures])
        tuning = sorted((t["rate"], t["top1"]) for t in own if t["kind"] == "tuning")
        rates = ", ".join(f"{rate:g}: {top1:.1f}" for rate, top1 in tuning)
        yield f"## {name}\n\n{table(header, rows)}" + f"\n\nRates, on the hold-out: {rates}." * bool(rates)


def main(
    sets: Annotated[list[str] | None, typer.Argument(metavar="NAME=DATA...")] = None,
    seeds: int = 1,
    side: Annotated[int, typer.Option(help="The timm loop's image size.")] = _TUNING_SIDE,
    rate: Annotated[float | None, typer.Option(help="[default: tuned on a hold-out, at 224 px]")] = None,
    ours: Annotated[list[str] | None, typer.Option(help=f"Of {list(OURS)}. [default: the first]")] = None,
    results: Path = TRIALS / "race.jsonl",
    write: Write = False,
):
    def once(run, **key):
        found = next((trial for trial in read_trials(results) if key.items() <= trial.items()), None)
        if found is None:
            append_trial(results, found := key | run() | {"machine": describe_machine()})
            print(found, flush=True)
        return found

    def race(name, data):
        chosen = rate or best_rate(
            lambda tried: once(partial(score_rate, data, tried), data=name, kind="tuning", rate=tried)["top1"]
        )
        for seed in range(seeds):
            key = {"data": name, "seed": seed, "side": side}
            goal = once(partial(run_timm, data, seed, side, chosen), kind="timm", rate=chosen, **key)["top1"]
            for kind in ours or ["no flags"]:
                once(partial(run_ours, data, seed, OURS[kind], goal), kind=kind, **key)

    for entry in sets or []:
        race(*entry.split("=", 1))
    trials = read_trials(results)
    if write:
        trials = publish_trials("race.jsonl", trials, ("data", "kind", "seed", "side", "rate"))
    machines = " / ".join(sorted({trial["machine"] for trial in trials}))
    note = f"{machines}. docs/performance.md has the method."
    show_page("race.md", "# From JPEGs to a good model", note, *page_of(trials), write=write)


if __name__ == "__main__":
    typer.run(main)
