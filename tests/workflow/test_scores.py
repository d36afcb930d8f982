import pytest
import torch
from scipy.stats import binomtest

from fgvc_layers.workflow.scores import accuracy


def wilson(right, trials):
    interval = binomtest(right, trials).proportion_ci(method="wilson")
    return pytest.approx((100 * right / trials, 100 * interval.low, 100 * interval.high), abs=0.01)


@pytest.mark.parametrize("photos_a_group", [1, 5])
@pytest.mark.parametrize(("right", "groups"), [(0, 1), (0, 8), (5, 8), (8, 8), (190, 200)])
def test_the_interval_is_wilsons_over_groups(right, groups, photos_a_group):
    numbers = torch.arange(groups).repeat(photos_a_group)
    assert accuracy(numbers < right, 3 * numbers) == wilson(right, groups)


def test_one_large_group_widens_the_interval():
    # Groups of 4, 1, 1, 1 and 1 weigh as 8^2 / 20 = 3.2 equal ones.
    _, low, high = accuracy(torch.ones(8, dtype=torch.bool), torch.tensor([0, 0, 0, 0, 1, 2, 3, 4]))
    assert (low, high) == pytest.approx((100 * 3.2 / (3.2 + 1.96**2), 100))


def test_the_mean_per_class_is_as_unsure_as_its_smallest_class_makes_it():
    classes = torch.tensor([0] * 98 + [2] * 2)
    mean, low, high = accuracy(classes == 0, torch.arange(100), classes)
    assert (mean, low, high) == pytest.approx((50, 21.4, 78.6), abs=0.3)
