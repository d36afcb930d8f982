"""Fitting linear classifiers on fixed features, in closed form.

Each is a linear discriminant with a shrunk covariance, which on fine-grained features matches or
beats logistic regression. Cross-validation then sets the scale of its logits.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

_SHRINKAGE = 0.5  # times the mean variance within classes, added to every variance
_FOLDS = 4
_ROWS_AT_ONCE = 4096
_MOST_CALIBRATION_LOGITS = 2**23


def fit_classifiers(
    features: Sequence[Tensor],
    labels: Tensor,
    groups: Tensor,
    known: Sequence[Tensor],
    is_new: Tensor,
    balance: bool,
) -> tuple[list[Tensor], float]:
    """Fit a classifier on each of `features` (N, D), for logits that are their sum.

    Returns each as a matrix (classes, D + 1), whose last column is the bias; and the cross-validated loss.

    Args:
        groups: Rows with one number belong together, and never check each other's fit.
        known: Each classifier as it stands. Only the classes marked in `is_new` are changed.
        balance: Take all classes to be equally likely, and not as frequent as they are in `labels`.
    """
    classes = len(is_new)
    counts = labels.bincount(minlength=classes).clamp(min=1)
    # A new class starts as the average known one, and the discriminant says how it differs from that.
    of_known = ~is_new / (~is_new).sum().clamp(min=1)
    starts = [torch.where(is_new[:, None], of_known @ matrix, matrix) for matrix in known]
    centre = is_new / classes if is_new.all() else of_known

    def fit_on(rows: Tensor) -> tuple[list[Tensor], Tensor]:
        """What the scales multiply: each discriminant, and two offsets for each class."""
        found = [_discriminant(x, labels, rows, classes) for x in features]
        # The mean of a few photos is noisy, which makes their class seem farther from everything.
        rarity = balance / labels[rows].bincount(minlength=classes).clamp(min=1)
        offsets = torch.stack([(rarity - centre @ rarity) * is_new, is_new.float() * ~is_new.all()])
        return [(matrix - centre @ matrix) * is_new[:, None] for matrix in found], offsets

    def terms(held: Tensor, rest: Tensor) -> Tensor:
        matrices, offsets = fit_on(rest)
        logits = [_apply(matrix, x[held]) for matrix, x in zip(matrices, features, strict=True)]
        return torch.cat([torch.stack(logits), offsets[:, None].expand(-1, len(held), -1)])

    trials = _cross_validation(labels, groups, _MOST_CALIBRATION_LOGITS // classes)
    held, prior = (
        torch.cat([held for held, _ in trials]),
        (counts / counts.max()).log() * is_new * (not balance),
    )
    fixed = sum((_apply(start, x[held]) for start, x in zip(starts, features, strict=True)), prior)
    checked = torch.cat([terms(*trial) for trial in trials], dim=1)
    scales, loss = _calibrate(checked, len(features), fixed, labels[held], balance)

    matrices, offsets = fit_on(torch.arange(len(labels)))
    fitted = [start + scale * matrix for start, scale, matrix in zip(starts, scales, matrices, strict=False)]
    fitted[0][:, -1] += prior + scales[len(features) :] @ offsets
    return fitted, loss


def _apply(matrix: Tensor, x: Tensor) -> Tensor:
    return F.linear(x, matrix[:, :-1], matrix[:, -1])


def _cross_validation(labels: Tensor, groups: Tensor, most: int) -> list[tuple[Tensor, Tensor]]:
    """Pairs of rows to check, `most` in all, and rows to fit on. Groups are dealt class by class."""
    numbers = groups.unique(return_inverse=True)[1]
    label_of = labels.new_zeros(int(numbers.max()) + 1).scatter_reduce(0, numbers, labels, "amax")
    folds = label_of.argsort(stable=True).argsort()[numbers] % _FOLDS
    every = torch.arange(len(labels))
    sample = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[:most]
    trials = [(sample[folds[sample] == fold], every[folds != fold]) for fold in range(_FOLDS)]
    trials = [(held[torch.isin(labels[held], labels[rest])], rest) for held, rest in trials]
    # Where no class has two groups, the photos have to check their own fit.
    return [(held, rest) for held, rest in trials if len(held)] or [(sample, every)]


def _discriminant(x: Tensor, labels: Tensor, rows: Tensor, classes: int) -> Tensor:
    """Each class's log-likelihood as a matrix (classes, D + 1), for Gaussians that share a covariance."""
    chunks, counts = rows.split(_ROWS_AT_ONCE), labels[rows].bincount(minlength=classes)
    means = x.new_zeros(classes, x.shape[1])
    for chunk in chunks:
        means.index_add_(0, labels[chunk], x[chunk] / counts[labels[chunk], None])
    centre = means[counts > 0].mean(0)
    offsets = (means - centre) * (counts > 0)[:, None]

    def residuals(chunk: Tensor) -> Tensor:
        return x[chunk] - means[labels[chunk]]

    scatter = sum(residuals(chunk).square().sum() for chunk in chunks) / x.shape[1]
    # The floor serves classes of one photo each, or of copies, which have no variance to measure.
    ridge = (_SHRINKAGE * scatter + 1e-3 * len(rows) * offsets.square().mean()).clamp(min=1e-20)
    if len(rows) < x.shape[1]:  # the same solution from the smaller matrix, by Woodbury's identity
        r = residuals(rows)
        weight = (offsets - _solve(r @ r.T, ridge, offsets @ r.T) @ r) / ridge
    else:
        gram = x.new_zeros(x.shape[1], x.shape[1])
        for r in map(residuals, chunks):
            gram.addmm_(r.T, r)
        weight = _solve(gram, ridge, offsets)
    weight *= len(rows)
    matrix = torch.cat([weight, -(weight * (centre + offsets / 2)).sum(1, keepdim=True)], dim=1)
    matrix[counts == 0, -1] = -(weight * offsets).sum(1).max()
    return matrix


def _solve(gram: Tensor, ridge: Tensor, rows: Tensor) -> Tensor:
    gram.diagonal().add_(ridge)
    return torch.linalg.solve(gram, rows.T).T


@torch.enable_grad()
def _calibrate(
    terms: Tensor, positive: int, fixed: Tensor, labels: Tensor, balance: bool
) -> tuple[Tensor, float]:
    """The scales of `terms` (K, N, classes) under which the labels are likeliest, the first few positive."""
    spreads = terms.std(2).mean(1)
    units = torch.where(spreads > 1e-6, 1 / spreads, 0)
    weights = 1 / labels.bincount(minlength=terms.shape[2]).clamp(min=1) if balance else None
    free = torch.zeros(len(terms), requires_grad=True)
    optimizer = torch.optim.LBFGS([free], max_iter=40, line_search_fn="strong_wolfe")

    def scales() -> Tensor:
        return torch.cat([free[:positive].exp(), free[positive:]]) * units

    def loss() -> Tensor:
        return F.cross_entropy(fixed + torch.einsum("k,knc->nc", scales(), terms), labels, weights)

    def objective() -> Tensor:
        optimizer.zero_grad()
        # A weak prior keeps the scales finite where no photo is ever mistaken.
        value = loss() + 0.1 * free.square().sum() / len(labels)
        value.backward()
        return value

    optimizer.step(objective)
    return scales().detach(), loss().item()
