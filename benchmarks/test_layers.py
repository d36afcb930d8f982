"""Each layer beside the paper's form, the best PyTorch form, that form compiled, and a copy of its input."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from kornia.augmentation import RandomJigsaw

from benchmarks import baselines, cases
from benchmarks.cases import DEVICE, ON_GPU
from fgvc_layers import FFA, HSFA, CovariancePool, FocusCrop, GeMPool, JigsawShuffle
from fgvc_layers.layers.norm_relu_max import NormBeforeMax, relu_max

FORMS = ["ours", "ours, compile=True", "paper", "best", "compiled", "copy"]
WITHOUT_PAPER = [form for form in FORMS if form != "paper"]
SCORERS = {
    "cosine": (baselines.cosine_matrix, baselines.cosine_linear),
    "distance": (baselines.distance_matrix, baselines.distance_linear),
    "l2": (baselines.l2_cdist, baselines.l2_matmul),
}
K, GRID = 30, 8
_MAX_MATRIX_BYTES = 12 * 2**30


def choose(form, *, backward=False, parameters=(), **functions):
    """The function to time: one of `functions`, with its backward pass if asked."""
    if form == "copy":
        return lambda x: [part.detach().clone() for part in (x if isinstance(x, list) else [x])]
    compiled = {"compiled": "best", "ours, compile=True": "ours"}
    eager = functions[compiled.get(form, form)]
    # Inside a function, as in a model: a compiled module has wrappers that a baseline would not.
    function = torch.compile(lambda x: eager(x)) if form in compiled else eager
    if not backward:
        return torch.no_grad()(function)

    def forward_and_backward(x):
        output = function(x)
        return torch.autograd.grad(
            output, [*(x if isinstance(x, list) else [x]), *parameters], output.detach()
        )

    return forward_and_backward


def row(case, backward):
    return f"{case}, {'with backward' if backward else 'forward'}"


@pytest.mark.parametrize("case", cases.FFA, ids=str)
# Scores carry no gradient, so one scorer shows the backward pass of all three.
@pytest.mark.parametrize(
    ("similarity", "backward"), [*((name, False) for name in SCORERS), ("distance", True)]
)
def test_ffa(measure, similarity, backward, case):
    forms = FORMS
    if 4 * case.batch * case.side**4 > _MAX_MATRIX_BYTES:  # the N x N matrix does not fit
        forms = [form for form in WITHOUT_PAPER if similarity != "l2" or form not in ("best", "compiled")]

    def baseline(score):
        def select(x):
            tokens = x.flatten(2).mT
            # Half precision is the faster on a GPU, where only L2 and cdist need more; on a CPU, the slower.
            half_serves = ON_GPU and similarity != "l2" and score is not baselines.distance_matrix
            return baselines.keep_top(
                tokens, score(tokens.detach() if half_serves else tokens.detach().float()), K
            )

        return select

    paper, best = map(baseline, SCORERS[similarity])
    build = partial(choose, backward=backward, ours=FFA(K, similarity), paper=paper, best=best)
    measure(f"FFA, {similarity}", row(case, backward), forms, build, case.inputs(backward))


@pytest.mark.parametrize(
    ("case", "backward"), [*((case, False) for case in cases.JIGSAW), (cases.JIGSAW[0], True)], ids=str
)
def test_jigsaw(measure, case, backward):
    refusing = {
        *(("best", "compiled", "kornia") if case.side % GRID else ()),
        *(["kornia"] if case.dtype == "uint8" else ()),
        *(["paper"] if backward else ()),  # the authors shuffle outside the graph
    }
    forms = [form for form in [*FORMS, "kornia"] if form not in refusing]
    build = partial(
        choose,
        backward=backward,
        ours=JigsawShuffle(GRID),
        paper=lambda images: baselines.jigsaw_by_swaps(images, GRID),
        best=lambda images: baselines.jigsaw_by_einops(images, GRID),
        kornia=RandomJigsaw((GRID, GRID), p=1.0),
    )
    measure("JigsawShuffle", row(case, backward), forms, build, case.inputs(backward))


@pytest.mark.parametrize("case", cases.HEAD, ids=str)
@pytest.mark.parametrize("backward", [False, True])
def test_stage_head_tail(measure, backward, case):
    """The head's convolutions are the same in every form, so these rows start after them."""

    def build(form):
        kind = NormBeforeMax if form.startswith("ours") else torch.nn.BatchNorm2d
        norm = kind(case.channels, device=DEVICE).train(backward)
        return choose(
            form,
            backward=backward,
            parameters=list(norm.parameters()),
            ours=lambda x: relu_max(norm(x)),
            paper=lambda x: F.max_pool2d(norm(x).relu_(), case.side),
            best=lambda x: (norm(x).flatten(2).max(2).values if backward else norm(x).amax((2, 3))).relu(),
        )

    measure("PMGStageHead: BN, ReLU, max", row(case, backward), FORMS, build, case.inputs(backward))


@pytest.mark.parametrize("case", cases.HSFA, ids=str)
@pytest.mark.parametrize("backward", [False, True])
def test_hsfa(measure, backward, case):
    stages = [
        case._replace(channels=case.channels * n, side=case.side // n).inputs(backward) for n in (1, 2, 4)
    ]
    build = partial(
        choose,
        backward=backward,
        ours=HSFA(),
        paper=lambda maps: torch.cat([F.adaptive_max_pool2d(x, 1).flatten(1) for x in maps], 1),
        best=lambda maps: torch.cat([x.amax((2, 3)) for x in maps], 1),
    )
    measure("HSFA", row(case, backward), FORMS, build, [list(maps) for maps in zip(*stages, strict=False)])


@pytest.mark.parametrize("case", cases.POOL, ids=str)
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("name", ["GeMPool", "CovariancePool"])
def test_pool(measure, name, backward, case):
    inputs = case.inputs(backward)
    if name == "GeMPool":
        layer = GeMPool().to(DEVICE)
        best = partial(baselines.gem, p=layer.p)
    else:
        layer = CovariancePool(case.channels).to(inputs[0])
        best = partial(baselines.covariance_root, project=layer.project)
    build = partial(choose, backward=backward, parameters=list(layer.parameters()), ours=layer, best=best)
    measure(name, row(case, backward), WITHOUT_PAPER, build, inputs)


@pytest.mark.parametrize("case", cases.CROP, ids=str)
def test_focus_crop(measure, case):
    """Every form finds its boxes by our rule."""
    layer, scores = FocusCrop(case.side // 2), torch.randn(case.batch, 16, 16, device=DEVICE) ** 3
    build = partial(
        choose,
        ours=lambda images: layer(images, scores),
        best=lambda images: baselines.crop_by_grid_sample(images, layer.boxes(scores), case.side // 2),
    )
    measure("FocusCrop", row(case, False), WITHOUT_PAPER, build, case.inputs())
