"""The record of finished trials, a JSON line each."""

import gc
import json
from dataclasses import asdict

import torch
from filelock import FileLock

from benchmarks.accuracy.trial import run_trial
from benchmarks.cases import HALF, describe_machine
from fgvc_layers import __version__
from fgvc_layers.workflow.splitting import digest_of


def key_of(row, seed, photos):
    """Changes with anything that the result depends on; the version stands for the factories' defaults."""
    settings = row.resolve()
    parts = row.method, row.variant, row.frozen, sorted(settings.model_args.items()), asdict(settings.recipe)
    return digest_of((__version__, *parts, seed, photos.fingerprint, photos.classes, len(photos.train)))


def read_results(path):
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return {found["key"]: found for found in map(json.loads, lines)}


def run_in_turn(trials, data, results, workers):
    machine = f"{'bf16' if HALF else 'fp32'} on {describe_machine()}"
    for key, (row, seed, photos) in trials.items():
        scores = run_trial(row, seed, photos, data, results.with_suffix(".turn"), workers)
        record = {"key": key, "row": row.label, "seed": seed, "machine": machine, **scores}
        with FileLock(results.with_suffix(".lock")), results.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
        print(f"{row.label}, seed {seed}: {scores['top1']:.1f}", flush=True)
        gc.collect()
        torch.cuda.empty_cache()
