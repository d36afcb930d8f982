import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch

from benchmarks.accuracy import page_of, run_trial, write_subset
from benchmarks.parts import RandomTokens
from fgvc_layers.workflow.data.datasets import open_dataset
from tests import tiny


def test_a_hold_out_leaves_the_test_split_alone_and_a_tail_falls_from_30_to_2(tmp_path):
    for split in ("train", "test"):
        tiny.write_photos(tmp_path / split, 32)
    (rarest,) = write_subset(tmp_path, None, True, True, tmp_path / "subset.csv")
    ((split, samples),) = open_dataset(tmp_path / "subset.csv").splits.items()
    counts = Counter(sample.label for sample in samples)
    assert (split, sorted(counts.values()), counts[rarest]) == ("train", [2, 8, 30], 2)
    assert {sample.path.parents[1].name for sample in samples} == {"train"}


@pytest.mark.parametrize("epochs", [0, 1])
def test_a_trial_learns_and_its_seeds_are_pooled(photos, epochs):
    trial = run_trial(photos, {"method": "plain", "epochs": epochs, **tiny.settings("plain")}, classes=2)
    assert (trial["frozen"], trial["epochs"]) == (100, epochs)
    trial |= {"data": "colours", "row": "no flags", "machine": "a laptop"}
    (page,) = page_of([trial | {"top1": top1} for top1 in (80, 90)])
    assert f"| no flags | {epochs} | 2 | 100.0 ± 0.0 | 85.0 ± 7.1 |" in page


def test_seconds_are_pooled_only_within_a_machine():
    row = {"data": "colours", "row": "no flags", "epochs": 4}
    runs = [("slow", 90, 70), ("fast", 10, 80), ("slow", 110, 90)]
    (page,) = page_of([row | dict(zip(("machine", "seconds", "top1"), run, strict=True)) for run in runs])
    assert "| no flags | 4 | 3 | 80.0 ± 10.0 | 100.0 ± 14.1 / 10.0 |" in page


def test_another_checkout_is_timed_by_its_own_package(photos, tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "fgvc_layers", tmp_path / "fgvc_layers")
    with (tmp_path / "fgvc_layers" / "workflow" / "__init__.py").open("a") as file:
        file.write("from functools import partial\ntrain = partial(train, epochs=0)\n")
    trial = run_trial(photos, {"method": "plain", **tiny.settings("plain")}, checkout=tmp_path)
    assert (trial["epochs"], trial["top1"]) == (0, 100)


def test_ffas_control_averages_k_distinct_tokens_of_any_place():
    weights = RandomTokens(3)(torch.eye(16).view(1, 16, 4, 4).expand(50, -1, -1, -1))
    assert (weights > 0).sum(1).tolist() == [3] * 50
    assert (weights.sum(0) > 0).all()
