"""Race `train` against a tuned timm loop and a linear probe, from a folder of JPEGs.

python -m benchmarks.race NAME=DATA... [--write]

All sides use one backbone, precision and attention. Each is scored on the test split after every epoch,
on its own clock. A trial is added to .benchmarks/race.jsonl as it ends, and the same command goes on
where it stopped.
"""

import logging
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer

from benchmarks import timm_loop
from benchmarks.cases import HALF, describe_machine
from benchmarks.pages import TRIALS, Write, append_trial, publish_trials, read_trials, show_page, table
from fgvc_layers.workflow import train
from fgvc_layers.workflow.data.datasets import open_dataset
from fgvc_layers.workflow.data.splits import given_splits
from fgvc_layers.workflow.precision import choose_attention

RATES = (3e-7, 1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4)
LOOP, PROBE, OURS = "timm loop", "linear probe", "train"
_TUNING_SIDE = 224


def numbered_splits(data):
    dataset = open_dataset(data)
    return [[(s.path, dataset.classes.index(s.label)) for s in split] for split in given_splits(dataset)]


def create(samples, side, seed):
    """A network with a classifier for the labels of `samples`, if there are any."""
    torch.manual_seed(seed)
    classes = len({label for _, label in samples})
    choose_attention(model := timm_loop.create(classes, side), HALF)
    return model


def score_rate(data, rate):
    """The loop's top-1 on a fifth of the training split, having learned from the rest."""
    samples, _ = numbered_splits(data)
    model = create(samples, _TUNING_SIDE, 0)
    list(timm_loop.fine_tune(model, [s for i, s in enumerate(samples) if i % 5], _TUNING_SIDE, rate, HALF))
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


def run_loop(data, seed, side, rate):
    """Like the other runs, it gives a curve of (epoch, top-1, seconds)."""
    start, (training, test) = time.perf_counter(), numbered_splits(data)
    model = create(training, side, seed)
    epochs = timm_loop.fine_tune(model, training, side, rate, HALF)
    return {
        "curve": [(n, timm_loop.top1(model, test, side, HALF), time.perf_counter() - start) for n in epochs]
    }


def run_probe(data, seed, side):
    start = time.perf_counter()
    top1 = timm_loop.probe(create([], side, seed), *numbered_splits(data), side, HALF)
    return {"curve": [(0, top1, time.perf_counter() - start)]}


def run_ours(data, seed, **settings):
    with tempfile.TemporaryDirectory() as folder:
        start, curve, log = time.perf_counter(), {}, logging.getLogger("fgvc_layers")

        def watch(_):
            """`train` logs a line once it has saved an epoch."""
            for line in read_trials(Path(folder, "metrics.jsonl"))[-1:]:
                curve.setdefault(
                    line["epoch"], (line["epoch"], line["val_top1"], time.perf_counter() - start)
                )

        log.setLevel(logging.INFO)
        log.addFilter(watch)
        try:
            last = train(data, folder, seed=seed, **settings)[-1]
        finally:
            log.removeFilter(watch)
            log.setLevel(logging.NOTSET)
        # The last point is the saved model, and all of the command's time.
        curve[max(curve)] = (max(curve), last["val_top1"], time.perf_counter() - start)
    return {"curve": list(curve.values())}


def seconds_to(goal, curve):
    return next((seconds for _, top1, seconds in curve if top1 >= goal - 1e-6), None)


def best_of(runs, kind, seed):
    """A rival may have run at several sizes or rates; the one to beat is the one that ended highest."""
    found = [run for run in runs if (run["kind"], run["seed"]) == (kind, seed)]
    return max(found, key=lambda run: run["curve"][-1][1], default=None)


def race_cell(trial, rival):
    """The time to the rival's last top-1, and the rival's own time to it over that."""
    if rival is None:
        return ""
    goal = rival["curve"][-1][1]
    if (seconds := seconds_to(goal, trial["curve"])) is None:
        return "not reached"
    ratio = seconds_to(goal, rival["curve"]) / seconds
    return f"{seconds:.0f} s" if trial is rival else f"{seconds:.0f} s, **{ratio:.2f}x**"


def page_of(trials):
    for name, machine in dict.fromkeys((trial["data"], trial["machine"]) for trial in trials):
        own = [trial for trial in trials if (trial["data"], trial["machine"]) == (name, machine)]
        runs, rows = [trial for trial in own if "curve" in trial], []
        epochs = range(1 + max((t["curve"][-1][0] for t in runs), default=0))
        for t in runs:
            points = {epoch: f"{top1:.1f} at {seconds:.0f} s" for epoch, top1, seconds in t["curve"]}
            title = t["kind"] if t["kind"] == OURS else f"{t['kind']}, {t['side']} px"
            title += f", rate {t['rate']:g}" if "rate" in t else ""
            races = [race_cell(t, best_of(runs, rival, t["seed"])) for rival in (PROBE, LOOP)]
            rows.append([title, str(t["seed"]), *(points.get(epoch, "") for epoch in epochs), *races])
        header = ["trainer", "seed", *(f"epoch {n}" for n in epochs), "to the probe's", "to the loop's"]
        tuning = sorted((t["rate"], t["top1"]) for t in own if t["kind"] == "tuning")
        rates = ", ".join(f"{rate:g}: {top1:.1f}" for rate, top1 in tuning)
        yield (
            f"## {name}\n\n{machine}.\n\n{table(header, rows)}"
            + f"\n\nRates, on the hold-out: {rates}." * bool(rates)
        )


def main(
    sets: Annotated[list[str] | None, typer.Argument(metavar="NAME=DATA...")] = None,
    seeds: int = 1,
    side: Annotated[int, typer.Option(help="The rivals' image size.")] = _TUNING_SIDE,
    rate: Annotated[float | None, typer.Option(help="[default: tuned on a hold-out, at 224 px]")] = None,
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
            once(partial(run_probe, data, seed, side), kind=PROBE, **key)
            once(partial(run_loop, data, seed, side, chosen), kind=LOOP, rate=chosen, **key)
            once(partial(run_ours, data, seed), kind=OURS, data=name, seed=seed)

    for entry in sets or []:
        race(*entry.split("=", 1))
    trials = read_trials(results)
    if write:
        trials = publish_trials("race.jsonl", trials, ("data", "machine", "kind", "seed", "side", "rate"))
    note = (
        "Top-1 in per cent against time. The last two columns give the time to each rival's final top-1, and "
        "how many times sooner that is than the rival. docs/performance.md has the method."
    )
    show_page("race.md", "# From JPEGs to a good model", note, *page_of(trials), write=write)


if __name__ == "__main__":
    typer.run(main)
