"""The frozen fit: a linear probe in closed form, which holds from one photo a class upward.

Whiten the features by their covariance within classes, and score each class by the cosine to its
mean. Without the division by the photo's own norm, which changes no ranking, that is a linear
layer. The cosine itself helps to tell photos that are of no class.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_SHRINKAGE = 0.5  # times the mean variance within classes, added to every variance
_FOLDS = 5
ELEMENTS_AT_ONCE = 2**22
# The calibrated scale of the logits is near 10 n^(2/3), for n photos a class; cross-validation refines it.
_USUAL_SCALE, _GROWTH, _PULL = 10.0, 2 / 3, 4.0


class CosineFit(NamedTuple):
    """One classifier. Its whitening is the matrix I - factor' factor, whose rank is at most the photos'."""

    centre: Tensor
    factor: Tensor
    weight: Tensor

    def logits(self, x: Tensor) -> Tensor:
        return (x - self.centre) @ self.weight.T

    def whitened_norms(self, x: Tensor) -> Tensor:
        x = x - self.centre
        return (x.square().sum(1) - (x @ self.factor.T).square().sum(1)).clamp(min=1e-20).sqrt()


def fit_cosine(x: Tensor, labels: Tensor, rows: Tensor, classes: int, centred: bool) -> CosineFit:
    """Fit on the given rows of features (N, D). A class with no row gets zero weights."""
    width, counts = x.shape[1], labels[rows].bincount(minlength=classes)[:, None]
    chunks, means = rows.split(max(ELEMENTS_AT_ONCE // width, 2 * width)), x.new_zeros(classes, width)
    for chunk in chunks:
        means.index_add_(0, labels[chunk], x[chunk] / counts[labels[chunk]])
    centre = means.sum(0) / counts.count_nonzero() * centred
    offsets = (means - centre) * (counts > 0)

    root = x.new_zeros(0, width)  # root' root is the scatter within classes
    for chunk in chunks:
        root = torch.cat([root, x[chunk] - means[labels[chunk]]])
        root = torch.linalg.qr(root, mode="r").R if len(root) > width else root
    # The second term serves classes of one photo each, or of copies, which have no variance to measure.
    ridge = _SHRINKAGE * root.square().sum() / width + 1e-3 * len(rows) * offsets.square().mean() + 1e-20
    gram = root @ root.T
    gram.diagonal().add_(ridge)
    factor = torch.linalg.solve_triangular(torch.linalg.cholesky(gram), root, upper=False)  # by Woodbury

    weight = offsets - offsets @ factor.T @ factor
    norms = (weight * offsets).sum(1, keepdim=True).clamp(min=1e-20).sqrt()
    return CosineFit(centre, factor, weight / norms)


class CrossValidated:
    """A `CosineFit` on each of several features of the same photos, and what each fold makes of the rest.

    Args:
        groups: Photos with one number stay in one fold.
        weigh: Give each fit the weight that it earns, and not an equal one.
        balance: Take all classes to be equally likely, and not as frequent as they are in `labels`.

    Attributes:
        scales: What to multiply each fit's logits by, so that their sum is calibrated.
        prior: What to add to that sum.
    """

    def __init__(
        self, features: list[Tensor], labels: Tensor, groups: Tensor, classes: int, balance: bool, weigh: bool
    ) -> None:
        self.features, counts = features, labels.bincount(minlength=classes)

        def fit(rows: Tensor) -> list[CosineFit]:  # the mean of all classes' means needs photos of each
            return [fit_cosine(x, labels, rows, classes, centred=bool(counts.all())) for x in features]

        self.fits = fit(torch.arange(len(labels)))
        self._folds = [(held, fit(rest)) for held, rest in _stratified_folds(labels, groups)]
        self.prior = (counts.clamp(min=1) / counts.max()).log() * (not balance)
        norms = [x.dist(one.centre) / len(x) ** 0.5 for x, one in zip(features, self.fits, strict=True)]
        shots = float(count_groups(labels, groups)[labels.unique()].log().mean().exp())
        self.scales = _USUAL_SCALE * shots**_GROWTH / torch.stack(norms).clamp(min=1e-10) / len(features)
        if self._folds:
            step = 1 + len(labels) * classes // ELEMENTS_AT_ONCE
            parts = [_logits(fits, [x[held[::step]] for x in features]) for held, fits in self._folds]
            # A fold has fewer photos than the whole, and so needs a lower scale, which matters for few.
            fewer = (1 - 1 / max(shots, 2)) ** _GROWTH
            logits = torch.cat(parts, dim=1) * self.scales[:, None, None] * fewer
            targets = labels[torch.cat([held[::step] for held, _ in self._folds])]
            self.scales *= calibrate(logits if weigh else logits.sum(0)[None], targets, balance, self.prior)

    def judge(self, fits: list[CosineFit], inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The calibrated logits, and each photo's `likeness`."""
        logits = torch.einsum("h,hnc->nc", self.scales, _logits(fits, inputs)) + self.prior
        return logits, likeness(fits, self.scales, inputs)

    def out_of_fold(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Batches of (rows, logits, likenesses), each from the fits that never saw those rows."""
        for held, fits in self._folds:
            for rows in held.split(max(ELEMENTS_AT_ONCE // len(self.prior), 1)):
                yield rows, *self.judge(fits, [x[rows] for x in self.features])


def likeness(fits: Sequence[CosineFit], scales: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """Each photo's best whitened cosine over its squared distance from the centre, by the weighed fits.

    Look-alikes have a low cosine, and other subjects lie far out.
    """
    norms = torch.stack([fit.whitened_norms(x) for fit, x in zip(fits, inputs, strict=True)])
    shares = scales / scales.sum()
    return torch.einsum("h,hnc->nc", shares, _logits(fits, inputs)).amax(1) / (shares @ norms) ** 3


def _logits(fits: Sequence[CosineFit], inputs: Sequence[Tensor]) -> Tensor:
    return torch.stack([fit.logits(x) for fit, x in zip(fits, inputs, strict=True)])


def count_groups(labels: Tensor, groups: Tensor) -> Tensor:
    """How many groups each class has photos in."""
    return torch.stack([labels, groups]).unique(dim=1)[0].bincount()


def _stratified_folds(labels: Tensor, groups: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Stratified group k-fold: (validation, training) rows. A class of one group is never validated."""
    numbers = groups.unique(return_inverse=True)[1]
    label_of = labels.new_zeros(int(numbers.max()) + 1).scatter_reduce(0, numbers, labels, "amax")
    folds = label_of.argsort(stable=True).argsort()[numbers] % _FOLDS
    pairs = [((folds == fold).nonzero()[:, 0], (folds != fold).nonzero()[:, 0]) for fold in range(_FOLDS)]
    pairs = [(held[torch.isin(labels[held], labels[rest])], rest) for held, rest in pairs]
    return [(held, rest) for held, rest in pairs if len(held)]


@torch.enable_grad()
def calibrate(logits: Tensor, labels: Tensor, balance: bool, prior: Tensor | float = 0.0) -> Tensor:
    """The factors (H,), near 1, for logits (H, N, classes) under whose sum the labels are likeliest."""
    weights = 1 / labels.bincount(minlength=logits.shape[2]).clamp(min=1) if balance else None
    change = torch.zeros(len(logits), requires_grad=True)
    optimizer = torch.optim.LBFGS([change], max_iter=40, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(torch.einsum("h,hnc->nc", change.exp(), logits) + prior, labels, weights)
        # The pull towards 1 steadies the factors on few photos, and bounds them where none is mistaken.
        value = loss + _PULL * change.square().mean() / len(labels)
        value.backward()
        return value

    optimizer.step(objective)
    return change.detach().exp()
