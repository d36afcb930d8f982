import pytest
import torch
import torch.nn.functional as F

from fgvc_layers.training import cosine_fit
from fgvc_layers.training.cosine_fit import CrossValidated, calibrate, fit_cosine, likeness


def draw(means, counts, mixing=None):
    labels = torch.arange(len(means)).repeat_interleave(torch.as_tensor(counts))
    noise = torch.randn(len(labels), means.shape[1])
    return means[labels] + (noise if mixing is None else noise @ mixing), labels


def fit(features, labels, groups=None, balance=True):
    groups = torch.arange(len(labels)) if groups is None else groups
    return CrossValidated(features, labels, groups, int(labels.max()) + 1, balance, weigh=True)


def logits(fitted, *inputs):
    return fitted.judge(fitted.fits, inputs)[0]


def recalls(fitted, means):
    fresh, truth = draw(means, 200)
    return (logits(fitted, fresh).argmax(1) == truth).view(len(means), -1).float().mean(1)


def overconfidence(fitted, means):
    fresh, truth = draw(means, 200)
    chances, guesses = logits(fitted, fresh).softmax(1).max(1)
    accuracy = (guesses == truth).float().mean().item()
    assert 0.25 < accuracy < 0.95  # or any scale would pass
    return chances.mean().item() - accuracy


@pytest.mark.parametrize("width", [6, 90])  # fewer features than photos, and more
@pytest.mark.parametrize("at_once", [2**22, 1])
def test_is_the_whitened_cosine_to_the_class_means(width, at_once, monkeypatch):
    monkeypatch.setattr(cosine_fit, "ELEMENTS_AT_ONCE", at_once)
    centres, mixing = torch.randn(4, width) + 50, torch.randn(width, width)
    (x, labels), (fresh, _) = draw(centres, [5, 10, 20, 25], mixing), draw(centres, 10, mixing)
    fitted = fit_cosine(x, labels, torch.arange(len(x)), 4, centred=True)

    means = torch.stack([x[labels == c].double().mean(0) for c in range(4)])
    within, offsets = torch.cov((x - means[labels]).T, correction=0), means - means.mean(0)
    ridge = 0.5 * within.diagonal().mean() + 1e-3 * offsets.square().mean()
    values, vectors = torch.linalg.eigh(within + ridge * torch.eye(width))
    whiten = vectors / values.sqrt()
    expected = F.normalize((fresh - means.mean(0)) @ whiten) @ F.normalize(offsets @ whiten).T

    cosines = fitted.logits(fresh) / fitted.whitened_norms(fresh)[:, None]
    torch.testing.assert_close(cosines, expected.float(), rtol=0, atol=1e-4)
    squares = ((fresh - means.mean(0)) @ whiten).square().sum(1) * ridge
    found = likeness([fitted], torch.tensor([3.0]), [fresh])
    torch.testing.assert_close(found, (expected.amax(1) / squares).float(), rtol=2e-3, atol=1e-7)


def test_a_far_photo_is_unlike_every_class_even_in_the_direction_of_one():
    means = torch.randn(3, 40)
    x, labels = draw(means, 20)
    fitted, scale = fit_cosine(x, labels, torch.arange(len(x)), 3, centred=True), torch.ones(1)
    far = fitted.centre + 5 * (means - fitted.centre)
    assert likeness([fitted], scale, [far]).max() < likeness([fitted], scale, [draw(means, 50)[0]]).min()


@pytest.mark.parametrize(
    ("count", "spread", "tolerance"), [(60, 0.4, 0.05), (10, 0.35, 0.05), (2, 0.6, 0.12)]
)
def test_is_as_sure_as_it_is_right_on_fresh_rows(count, spread, tolerance):
    means = spread * torch.randn(40, 64)
    x, labels = draw(means, count)
    assert abs(overconfidence(fit([x], labels), means)) < tolerance


def test_copies_in_one_group_make_it_no_surer():
    means = 0.35 * torch.randn(40, 64)
    x, labels = draw(means, 10)
    groups = torch.arange(len(x)).repeat_interleave(5)
    assert abs(overconfidence(fit([x[groups]], labels[groups], groups), means)) < 0.05
    assert overconfidence(fit([x[groups]], labels[groups]), means) > 0.15


def test_features_that_say_nothing_get_next_to_no_weight():
    x, labels = draw(torch.randn(5, 8), 60)
    noise = torch.randn(len(x), 30)
    fitted = fit([x, noise], labels)
    useful, useless = (
        s * f.logits(x) for s, f, x in zip(fitted.scales, fitted.fits, [x, noise], strict=True)
    )
    assert useless.std() < 0.15 * useful.std()


@pytest.mark.parametrize("counts", [[1] * 20, [2] * 20, [1] + [2] * 19, [1] + [30] * 19])
def test_a_photo_or_two_a_class_is_enough(counts):
    means = 1.5 * torch.randn(20, 64)
    x, labels = draw(means, counts)
    assert recalls(fit([x], labels), means).min() > 0.85
    assert logits(fit([torch.ones_like(x)], labels), x).isfinite().all()


def test_common_and_rare_classes_are_both_learned():
    means = 0.7 * torch.randn(24, 64)
    x, labels = draw(means, [80] * 4 + [2] * 19 + [1])
    balanced, natural = (recalls(fit([x], labels, balance=on), means) for on in (True, False))
    assert balanced[:4].min() > 0.9
    assert balanced[4:].mean() > max(0.7, natural[4:].mean() + 0.05)
    assert balanced[-1] > 0.3


@pytest.mark.parametrize("single", [3, 10])
def test_classes_of_one_group_are_learned_and_never_checked_against_themselves(single):
    means = torch.randn(10, 64)
    x, labels = draw(means, 8)
    fitted = fit([x], labels, torch.where(labels < single, labels, 100 + torch.arange(len(x))))
    assert recalls(fitted, means).min() > 0.9
    checked = sorted(row for rows, _, _ in fitted.out_of_fold() for row in rows.tolist())
    assert checked == list(range(8 * single, 80))


def test_balance_changes_nothing_on_even_data():
    x, labels = draw(torch.randn(5, 8), 20)
    torch.testing.assert_close(*(logits(fit([x], labels, balance=on), x) for on in (False, True)))


def test_calibration_finds_the_temperature_and_stays_finite_with_no_mistake():
    true = 2 * torch.randn(4000, 5)
    labels = true.softmax(1).multinomial(1)[:, 0]
    assert calibrate(3 * true[None], labels, balance=False).item() == pytest.approx(1 / 3, rel=0.1)
    assert 1 < calibrate(torch.eye(5)[None], torch.arange(5), balance=True).item() < 3
