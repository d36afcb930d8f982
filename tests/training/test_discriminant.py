import pytest
import torch
import torch.nn.functional as F

from fgvc_layers.training.discriminant import fit_classifiers
from tests.references import assert_near


def draw(means, counts, mixing=None):
    labels = torch.arange(len(means)).repeat_interleave(torch.as_tensor(counts))
    noise = torch.randn(len(labels), means.shape[1])
    return means[labels] + (noise if mixing is None else noise @ mixing), labels


def fit(features, labels, groups=None, balance=True, known=None, is_new=None):
    classes = int(labels.max()) + 1
    known = known or [torch.zeros(classes, x.shape[1] + 1) for x in features]
    groups = torch.arange(len(labels)) if groups is None else groups
    is_new = torch.ones(classes, dtype=torch.bool) if is_new is None else is_new
    return fit_classifiers(features, labels, groups, known, is_new, balance)[0]


def logits(matrix, x):
    return x @ matrix[:, :-1].T + matrix[:, -1]


@pytest.mark.parametrize("width", [6, 90])  # fewer features than photos, and more
def test_is_the_shrunk_discriminant_up_to_a_scale(width):
    x, labels = draw(torch.randn(4, width) + 50, 15, torch.randn(width, width))
    (matrix,) = fit([x], labels)
    x = x.double()
    means = torch.stack([x[labels == c].mean(0) for c in range(4)])
    within = torch.cov((x - means[labels]).T)
    precision = (within + 0.5 * within.trace() / width * torch.eye(width)).inverse()
    expected = -torch.einsum("ncd,de,nce->nc", x[:, None] - means, precision, x[:, None] - means)
    actual, expected = (
        F.layer_norm(y - y.mean(1, keepdim=True), y.shape) for y in (logits(matrix.double(), x), expected)
    )
    assert_near(actual, expected, 5e-3)


@pytest.mark.parametrize("copies", [1, 5])
def test_is_as_sure_as_it_is_right_on_fresh_rows(copies):
    means = 0.25 * torch.randn(5, 40)
    (x, labels), (fresh, truth) = draw(means, 60), draw(means, 1000)
    groups = torch.arange(len(x)).repeat_interleave(copies)
    (matrix,) = fit([x[groups]], labels[groups], groups)
    chances, guesses = logits(matrix, fresh).softmax(1).max(1)
    assert chances.mean().item() == pytest.approx((guesses == truth).float().mean().item(), abs=0.06)


def test_features_that_say_nothing_get_next_to_no_weight():
    x, labels = draw(torch.randn(5, 8), 60)
    noise = torch.randn(len(x), 30)
    useful, useless = fit([x, noise], labels)
    assert logits(useless, noise).std() < 0.1 * logits(useful, x).std()


def test_rare_classes_are_not_outvoted():
    means = 0.4 * torch.randn(12, 60)
    (x, labels), (fresh, truth) = draw(means, [60] * 4 + [10] * 4 + [3] * 4), draw(means, 200)
    right = [logits(fit([x], labels, balance=on)[0], fresh).argmax(1) == truth for on in (False, True)]
    assert right[1][truth >= 8].float().mean() > right[0][truth >= 8].float().mean() + 0.15
    assert right[1].sum() > right[0].sum()


def test_balance_changes_nothing_on_even_data():
    x, labels = draw(torch.randn(5, 8), 20)
    assert_near(fit([x], labels, balance=False)[0], fit([x], labels)[0], 1e-3)


def test_known_classes_keep_their_rows_and_a_new_one_is_learned_beside_them():
    means = torch.randn(4, 20)
    old = torch.cat([fit([x], labels)[0] for x, labels in [draw(means[:3], 50)]] + [torch.zeros(1, 21)])
    (x, labels), (fresh, truth) = draw(means, [4, 4, 4, 20]), draw(means, 200)
    (matrix,) = fit([x], labels, known=[old], is_new=torch.arange(4) == 3)
    assert torch.equal(matrix[:3], old[:3])
    assert (logits(matrix, fresh).argmax(1) == truth).view(4, -1).float().mean(1).min() > 0.85


@pytest.mark.parametrize("counts", [[1, 1, 1], [1, 2, 9]])
def test_a_photo_a_class_is_enough(counts):
    x, labels = draw(10 * torch.randn(3, 5), counts)
    assert torch.equal(logits(fit([x], labels)[0], x).argmax(1), labels)
    assert fit([torch.ones_like(x)], labels)[0].isfinite().all()
