from collections import Counter

from benchmarks.accuracy import page_of, run_trial, write_subset
from fgvc_layers.workflow import read_dataset
from tests import tiny


def test_a_hold_out_leaves_the_test_split_alone_and_a_tail_falls_from_30_to_2(tmp_path):
    for split in ("train", "test"):
        tiny.write_photos(tmp_path / split, 32)
    (rarest,) = write_subset(tmp_path, None, True, True, tmp_path / "subset.csv")
    ((split, samples),) = read_dataset(tmp_path / "subset.csv").items()
    counts = Counter(sample.label for sample in samples)
    assert (split, sorted(counts.values()), counts[rarest]) == ("train", [2, 8, 30], 2)
    assert {sample.path.parents[1].name for sample in samples} == {"train"}


def test_a_trial_learns_and_its_seeds_are_pooled(photos):
    trial = run_trial(photos, {"method": "plain", "epochs": 1, **tiny.settings("plain")}, classes=2)
    assert (trial["frozen"], trial["epochs"]) == (100, 1)
    (page,) = page_of([trial | {"data": "colours", "row": "no flags", "top1": top1} for top1 in (80, 90)])
    assert "| no flags | 1 | 2 | 100.0 ± 0.0 | 85.0 ± 7.1 |" in page
