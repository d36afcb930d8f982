"""Train each method beside the plain backbone, and write the tables of docs/accuracy.md.

python -m benchmarks.accuracy DATA

Finished trials are kept in --results, so the same command goes on where it stopped.
"""

import multiprocessing
import re
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.accuracy.page import write_table
from benchmarks.accuracy.results import key_of, read_results, run_in_turn
from benchmarks.accuracy.rows import tables
from benchmarks.accuracy.trial import hold_out
from fgvc_layers.workflow.splitting import read_training_data


def main(
    data: Path,
    table: Annotated[
        list[str] | None, typer.Option(help="Repeatable. [default: methods, transifc, pmg, time]")
    ] = None,
    only: Annotated[str, typer.Option(help="Run only the rows that match this pattern.")] = "",
    seeds: int = 3,
    epochs: Annotated[int, typer.Option(min=2)] = 6,
    classes: Annotated[int | None, typer.Option(help="Keep only the first classes.")] = None,
    max_img_size: int = 448,
    jobs: Annotated[int, typer.Option(help="Processes that share the device; 0 only writes the page.")] = 1,
    workers: int | None = None,
    results: Path = Path(".benchmarks/accuracy.jsonl"),
):
    photos, every = read_training_data(data, seed=0), tables(epochs, max_img_size)
    kept = photos.classes[:classes]
    train, val = (
        [sample for sample in split if sample.label in kept] for split in (photos.train, photos.val)
    )
    photos = replace(photos, classes=kept, train=train, val=val)
    chosen = {name: every[name] for name in table or ("methods", "transifc", "pmg", "time")}

    def split_of(name, seed):
        return hold_out(photos, seed) if name == "tuning" else photos

    def trials_of(name, row):
        for seed in range(seeds):
            split = split_of(name, seed)
            yield key_of(row, seed, split), (row, seed, split)

    # A table's trials on one backbone at one size go to one process, which compiles its blocks once.
    queues, planned = defaultdict(list), set(read_results(results))
    for name, rows in chosen.items():
        for row in rows:
            queue = name, row.settings["backbone"], row.settings["img_size"], row.variant == "authors"
            for key, trial in trials_of(name, row):
                if key not in planned and re.search(only, row.label):
                    planned.add(key)
                    queues[queue].append((key, trial))
    if jobs:
        results.parent.mkdir(parents=True, exist_ok=True)
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
            by_seed = (dict(sorted(queue, key=lambda entry: entry[1][1])) for queue in queues.values())
            for job in [pool.submit(run_in_turn, trials, data, results, workers) for trials in by_seed]:
                job.result()

    done = read_results(results)
    for name, rows in chosen.items():
        found = [(row, [done[key] for key, _ in trials_of(name, row) if key in done]) for row in rows]
        write_table(name, [(row, trials) for row, trials in found if trials], split_of(name, 0))


if __name__ == "__main__":
    typer.run(main)
