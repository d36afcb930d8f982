"""The race against a timm loop. Nothing here judges a time."""

import math

import pytest

from benchmarks import race, timm_loop
from tests import tiny


@pytest.mark.parametrize("peak", race.RATES)
def test_the_search_follows_the_best_rate_beyond_its_first_three(peak):
    assert race.best_rate(lambda rate: -abs(math.log(rate / peak))) == peak


def test_every_side_learns_and_is_scored_after_each_epoch(tmp_path, monkeypatch):
    data, settings = tmp_path / "data", tiny.pretrained_vit(tmp_path / "vit")
    tiny.write_photos(data / "train", 16)
    tiny.write_photos(data / "test", 2, seed=1)
    monkeypatch.setattr(timm_loop, "BACKBONE", settings["backbone"])
    monkeypatch.setattr(timm_loop, "HEAD_RATE", 0.05)
    trials = race.run_probe(data, 0, 56), race.run_loop(data, 0, 56, 1e-4), race.run_ours(data, 0, **settings)
    for trial, expected in zip(trials, ([0], [1, 2, 3, 4], [0, 1, 2, 3, 4]), strict=True):
        epochs, scores, seconds = map(list, zip(*trial["curve"], strict=True))
        assert (epochs, scores[-1], seconds) == (expected, 100, sorted(seconds))


def test_each_clock_stops_at_the_first_epoch_that_reaches_the_goal():
    curves = {
        race.PROBE: [(0, 80, 10)],
        race.LOOP: [(1, 70, 100), (2, 91, 200), (3, 90, 300)],
        race.OURS: [(0, 85, 20), (1, 90, 40), (2, 95, 60)],
    }
    key = {"data": "colours", "machine": "any", "seed": 0, "side": 224}
    (page,) = race.page_of([key | {"kind": kind, "curve": curve} for kind, curve in curves.items()])
    probe, loop, ours = (line.split(" | ")[-2:] for line in page.splitlines()[-3:])
    assert probe == ["10 s", "not reached |"]
    assert loop == ["200 s, **0.05x**", "200 s |"]
    assert ours == ["20 s, **0.50x**", "40 s, **5.00x** |"]


def test_a_rival_has_a_row_at_each_size_and_its_best_is_the_one_to_beat():
    key = {"data": "colours", "machine": "any", "seed": 0}
    trials = [
        key | {"kind": race.LOOP, "side": 336, "curve": [(1, 90, 200)]},
        key | {"kind": race.LOOP, "side": 224, "curve": [(1, 70, 100)]},
        key | {"kind": race.OURS, "curve": [(0, 80, 10), (1, 95, 50)]},
    ]
    (page,) = race.page_of(trials)
    last_cells = [line.split(" | ")[-1] for line in page.splitlines()[-3:]]
    assert last_cells == ["200 s |", "not reached |", "50 s, **4.00x** |"]
