"""Train each method beside the plain backbone, and print their accuracy.

python -m benchmarks.accuracy NAME=DATA... [--write]

Each trial is one call of `train`, and is added to .benchmarks/accuracy.jsonl as it ends. The same command
goes on where it stopped; after a change to the training, delete that file.
"""

import csv
import inspect
import json
import logging
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Annotated

import typer

from benchmarks.cases import describe_machine
from benchmarks.pages import (
    TRIALS,
    Write,
    append_trial,
    mean_and_deviation,
    publish_trials,
    read_trials,
    show_page,
    table,
)
from benchmarks.parts import PARTS, transifc_random
from fgvc_layers import register
from fgvc_layers.workflow import evaluate, train
from fgvc_layers.workflow.data.datasets import open_dataset
from fgvc_layers.workflow.data.splits import given_splits

BACKBONES = {
    "DINOv2-S": "vit_small_patch14_reg4_dinov2.lvd142m",
    "ConvNeXt-T": "convnext_tiny.fb_in22k",
    "Swin-T": "swin_tiny_patch4_window7_224.ms_in1k",
    "ResNet-50": "resnet50.tv_in1k",
    "ResNet-18": "resnet18.a1_in1k",
}
ROWS = {
    "no flags": {},
    "no flags, earlier release": {},
    "DINOv2-B": {"backbone": "vit_base_patch14_reg4_dinov2.lvd142m"},
    "tune=all": {"tune": "all"},
    "DINOv2-S plain, 448 px": {"method": "plain", "img_size": 448},
    **{
        f"{name} {method}": {"method": method, "backbone": backbone}
        for (name, backbone), method in product(
            BACKBONES.items(), ("plain", "transifc", "transifc_plus", "pmg")
        )
    },
    "ResNet-18 focus": {"backbone": BACKBONES["ResNet-18"]},
    **{
        f"ResNet-18 plain, {pool}": {"method": "plain", "backbone": BACKBONES["ResNet-18"], "pool": pool}
        for pool in ("gem", "covariance", "bilinear", "attention")
    },
    "DINOv2-S plain, balance=false": {"method": "plain", "balance": False},
    **{f"parts: {name}": part | {"backbone": BACKBONES["ResNet-18"]} for name, part in PARTS.items()},
    "transifc_paper": {"recipe": "transifc_paper"},
    "pmg_paper": {"recipe": "pmg_paper"},
}


def write_subset(data, classes, tail, hold_out, path):
    """List the first classes in a CSV. A `tail` leaves them from 30 down to 2 training photos."""
    dataset = open_dataset(data)
    kept, counts = dataset.classes[:classes], defaultdict(int)
    # Neighbours in the list are often look-alikes, so deal the sizes out across it.
    ranked = sorted(kept, key=lambda name: kept.index(name) * 0.618 % 1)
    most = {name: round(30 * (2 / 30) ** (rank / (len(kept) - 1))) for rank, name in enumerate(ranked)}
    training, test = given_splits(dataset)
    with path.open("w", encoding="utf-8", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["path", "label", "split"])
        for split, samples in {"train": training, "test": [] if hold_out else test}.items():
            for photo, label, _ in samples:
                counts[split, label] += 1
                if label in most and not (tail and split == "train" and counts[split, label] > most[label]):
                    rows.writerow([photo.resolve(), label, split])
    return ranked[-(len(kept) // 3) :]


def timed_train(data, run, settings):
    start = time.perf_counter()
    last = train(data, run, **settings)[-1]
    return last | {"seconds": time.perf_counter() - start}


def timed_train_in(checkout, data, run, settings):
    """The same, by the package in another folder."""
    call = f"timed_train({str(Path(data).resolve())!r}, {str(run)!r}, {settings!r})"
    imports = "import json, time\nfrom fgvc_layers.workflow import train"
    script = f"{imports}\n{inspect.getsource(timed_train)}\nprint(json.dumps({call}))"
    return json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=checkout))


def run_trial(data, settings, classes=None, tail=False, hold_out=False, checkout=None):
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        if classes or tail or hold_out:
            rarest = write_subset(data, classes, tail, hold_out, data := Path(folder, "subset.csv"))
        last = timed_train_in(checkout, data, run, settings) if checkout else timed_train(data, run, settings)
        found = {
            "epochs": json.loads((run / "run.json").read_bytes())["settings"]["epochs"],
            "seconds": last["seconds"],
            "top1": last["val_top1"],
            "mean_per_class": last["val_mean_per_class"],
        }
        if last.get("frozen_top1") is not None:  # 0.5.0 has none
            found["frozen"] = last["frozen_top1"]
        if tail:
            recalls = evaluate(run, data).classes
            found["rarest_third"] = mean(recalls[name]["recall"] for name in rarest)
    return found


def page_of(trials):
    def cell(found, key):
        pooled = defaultdict(list)
        for trial in found:
            if key in trial:  # accuracy pools across machines, and time does not
                pooled[trial["machine"] if key == "seconds" else None].append(trial[key])
        return " / ".join(map(mean_and_deviation, pooled.values()))

    grouped = defaultdict(lambda: defaultdict(list))
    for trial in sorted(
        trials, key=lambda trial: (trial["data"], [*ROWS].index(trial["row"]), trial["epochs"])
    ):
        grouped[trial["data"]][trial["row"], trial["epochs"]].append(trial)
    columns = {"frozen": "frozen fit", "top1": "saved model", "mean_per_class": "mean per class"}
    columns |= {"rarest_third": "rarest third", "seconds": "seconds"}
    for data, rows in grouped.items():
        keys = [key for key in columns if any(key in trial for found in rows.values() for trial in found)]
        body = [
            [row, str(epochs), str(len(found)), *(cell(found, key) for key in keys)]
            for (row, epochs), found in rows.items()
        ]
        yield f"## {data}\n\n{table(['model', 'epochs', 'seeds', *map(columns.get, keys)], body)}"


def main(
    sets: Annotated[list[str] | None, typer.Argument(metavar="NAME=DATA...")] = None,
    only: Annotated[
        str, typer.Option(help="Run the rows that match this pattern.")
    ] = "flags$|^[^:]* (plain|transifc)$",
    seeds: int = 3,
    epochs: Annotated[int | None, typer.Option(help="[default: the recipe's]")] = None,
    img_size: Annotated[int | None, typer.Option(help="[default: the recipe's]")] = None,
    earlier: Annotated[Path | None, typer.Option(help="A checkout, for the earlier release's row.")] = None,
    classes: Annotated[int | None, typer.Option(help="Keep only the first classes.")] = None,
    tail: Annotated[bool, typer.Option(help="Cut the training photos to a long tail.")] = False,
    hold_out: Annotated[bool, typer.Option(help="Score a hold-out of the training split, to tune.")] = False,
    results: Path = TRIALS / "accuracy.jsonl",
    write: Write = False,
):
    register(transifc_random)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("fgvc_layers").setLevel(logging.INFO)
    for seed, entry, row in product(range(seeds), sets or [], filter(re.compile(only).search, ROWS)):
        name, _, data = entry.partition("=")
        name += f", first {classes} classes" * bool(classes) + ", long tail" * tail + ", hold-out" * hold_out
        name += f", {img_size} px" * bool(img_size)
        if (is_earlier := "earlier release" in row) and not earlier:
            raise typer.BadParameter(f"the row {row!r} needs --earlier")
        key = {"data": name, "row": row, "seed": seed, "epochs_asked": epochs}
        if not any(key.items() <= trial.items() for trial in read_trials(results)):
            given = {"seed": seed, "epochs": epochs, "img_size": img_size}
            settings = ROWS[row] | {option: value for option, value in given.items() if value is not None}
            found = key | run_trial(data, settings, classes, tail, hold_out, earlier if is_earlier else None)
            append_trial(results, found | {"machine": describe_machine()})
            print(found, flush=True)
    trials = read_trials(results)
    if write:
        trials = publish_trials("accuracy.jsonl", trials, ("data", "row", "seed", "epochs_asked"))
    machines = " / ".join(sorted({trial["machine"] for trial in trials}))
    note = (
        "Top-1 in per cent, as the mean ± the standard deviation over seeds. docs/accuracy.md has the method."
        "\nA slash separates the seconds on different makes of CPU, which accuracy.jsonl names."
    )
    show_page("accuracy.md", "# Accuracy", f"{note}\n{machines}.", *page_of(trials), write=write)


if __name__ == "__main__":
    typer.run(main)
