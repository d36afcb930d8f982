"""The race against a timm loop. Nothing here judges a time."""

import math

import pytest

from benchmarks import race
from tests import tiny


@pytest.mark.parametrize("peak", race.RATES)
def test_the_search_follows_the_best_rate_beyond_its_first_three(peak):
    assert race.best_rate(lambda rate: -abs(math.log(rate / peak))) == peak


@pytest.mark.parametrize(("goal", "epoch"), [(50, 0), (101, 2)])
def test_our_clock_stops_at_the_first_epoch_that_reaches_the_goal(goal, epoch, tmp_path):
    tiny.write_photos(tmp_path / "train", 6)
    tiny.write_photos(tmp_path / "test", 2, seed=1)
    found = race.run_ours(tmp_path, 0, {"method": "plain", "epochs": 2, **tiny.settings("plain")}, goal)
    assert found["epoch"] == epoch
    loop = found | {"kind": "timm", "rate": 1e-5, "top1": goal, "seconds": 3 * found["seconds"]}
    key = {"data": "colours", "seed": 0, "side": 224}
    (page,) = race.page_of([loop | key, found | key | {"kind": "no flags"}])
    assert ("**3.0x**" if epoch == 0 else "not reached") in page
