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
SCORERS = {
    "cosine": (baselines.cosine_matrix, baselines.cosine_linear),
    "distance": (baselines.distance_matrix, baselines.distance_linear),
    "l2": (baselines.l2_cdist, baselines.l2_matmul),
}
K, GRID = 30, 8
_MAX_MATRIX_BYTES = 12 * 2**30


def choose(form, backward, *, parameters=(), **functions):
    """The function to time: one of `functions`, with its backward pass if asked."""
    if form == "copy":
        return lambda x: [part.detach().clone() for part in (x if isinstance(x, list) else [x])]
    compiled = {"compiled": "best", "ours, compile=True": "ours"}
    function = torch.compile(functions[compiled[form]]) if form in compiled else functions[form]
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


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("case", cases.FFA, ids=str)
# Scores carry no gradient, so one scorer shows the backward pass of all three.
@pytest.mark.parametrize(
    ("similarity", "backward"), [*((name, False) for name in SCORERS), ("distance", True)]
)
def test_ffa(measure, similarity, backward, case, form):
    builds_matrix = form == "paper" or (similarity == "l2" and form in ("best", "compiled"))
    if builds_matrix and 4 * case.batch * case.side**4 > _MAX_MATRIX_BYTES:
        pytest.skip("the N x N matrix does not fit")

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
    function = choose(form, backward, ours=FFA(K, similarity), paper=paper, best=best)
    measure(f"FFA, {similarity}", row(case, backward), form, function, case.inputs(backward))


@pytest.mark.parametrize("form", [*FORMS, "kornia"])
@pytest.mark.parametrize(
    ("case", "backward"), [*((case, False) for case in cases.JIGSAW), (cases.JIGSAW[0], True)], ids=str
)
def test_jigsaw(measure, case, backward, form):
    if case.side % GRID and form in ("best", "compiled", "kornia"):
        pytest.skip("this form needs sides that divide")
    if form == "kornia" and case.dtype == "uint8":
        pytest.skip("kornia refuses uint8")
    if form == "paper" and backward:
        pytest.skip("the authors shuffle outside the graph")
    function = choose(
        form,
        backward,
        ours=JigsawShuffle(GRID),
        paper=lambda images: baselines.jigsaw_by_swaps(images, GRID),
        best=lambda images: baselines.jigsaw_by_einops(images, GRID),
        kornia=RandomJigsaw((GRID, GRID), p=1.0),
    )
    measure("JigsawShuffle", row(case, backward), form, function, case.inputs(backward))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("case", cases.HEAD, ids=str)
@pytest.mark.parametrize("backward", [False, True])
def test_stage_head_tail(measure, backward, case, form):
    """The head's convolutions are the same in every form, so these rows start after them."""
    norm = (NormBeforeMax if form.startswith("ours") else torch.nn.BatchNorm2d)(case.channels, device=DEVICE)
    norm.train(backward)
    function = choose(
        form,
        backward,
        parameters=list(norm.parameters()),
        ours=lambda x: relu_max(norm(x)),
        paper=lambda x: F.max_pool2d(norm(x).relu_(), case.side),
        best=lambda x: norm(x).flatten(2).max(2).values.relu() if backward else norm(x).amax((2, 3)).relu(),
    )
    measure("PMGStageHead: BN, ReLU, max", row(case, backward), form, function, case.inputs(backward))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("case", cases.HSFA, ids=str)
@pytest.mark.parametrize("backward", [False, True])
def test_hsfa(measure, backward, case, form):
    stages = [
        case._replace(channels=case.channels * n, side=case.side // n).inputs(backward) for n in (1, 2, 4)
    ]
    function = choose(
        form,
        backward,
        ours=HSFA(),
        paper=lambda maps: torch.cat([F.adaptive_max_pool2d(x, 1).flatten(1) for x in maps], 1),
        best=lambda maps: torch.cat([x.amax((2, 3)) for x in maps], 1),
    )
    measure("HSFA", row(case, backward), form, function, [list(maps) for maps in zip(*stages, strict=False)])


@pytest.mark.parametrize("form", [form for form in FORMS if form != "paper"])
@pytest.mark.parametrize("case", cases.POOL, ids=str)
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("name", ["GeMPool", "CovariancePool"])
def test_pool(measure, name, backward, case, form):
    inputs = case.inputs(backward)
    if name == "GeMPool":
        layer = GeMPool().to(DEVICE)
        best = partial(baselines.gem, p=layer.p)
    else:
        layer = CovariancePool(case.channels).to(inputs[0])
        best = partial(baselines.covariance_root, project=layer.project)
    function = choose(form, backward, parameters=list(layer.parameters()), ours=layer, best=best)
    measure(name, row(case, backward), form, function, inputs)


@pytest.mark.parametrize("form", [form for form in FORMS if form != "paper"])
@pytest.mark.parametrize("case", cases.CROP, ids=str)
def test_focus_crop(measure, case, form):
    """Every form finds its boxes by our rule."""
    layer, scores = FocusCrop(case.side // 2), torch.randn(case.batch, 16, 16, device=DEVICE) ** 3
    function = choose(
        form,
        False,
        ours=lambda images: layer(images, scores),
        best=lambda images: baselines.crop_by_grid_sample(images, layer.boxes(scores), case.side // 2),
    )
    measure("FocusCrop", row(case, False), form, function, case.inputs())
