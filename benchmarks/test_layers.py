"""Each layer beside other implementations of it, with one table for each layer, input and pass.

ours, ours_compiled: the layer, eager and under `torch.compile`.
paper: as the paper or its authors' code has it.
best, best_compiled: the fastest plain PyTorch that we know.
indexing: FFA's `best`, picking the tokens by indexing and not by `gather`, which a CPU often prefers.
copy: a copy of the input, for scale.
"""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from benchmarks import baselines, cases
from benchmarks.cases import DEVICE, ON_GPU
from fgvc_layers import FFA, HSFA, CovariancePool, FocusCrop, GeMPool, JigsawShuffle
from fgvc_layers.layers.stage_head import NormReluMax

FORMS = ["ours", "ours_compiled", "paper", "best", "best_compiled", "copy"]
WITHOUT_PAPER = [form for form in FORMS if form != "paper"]
SCORERS = {
    "cosine": (baselines.cosine_matrix, baselines.cosine_linear),
    "distance": (baselines.distance_matrix, baselines.distance_linear),
    "l2": (baselines.l2_cdist, baselines.l2_matmul),
}
PASSES = ["forward", "backward"]  # "backward" times both
K, GRID = 30, 8
_MAX_MATRIX_BYTES = 12 * 2**30


def rows(inputs, passes, forms, prefix=()):
    """The parameters (*prefix, case, passes, form). `forms` is a list, or a function of the case."""
    return [
        pytest.param(*prefix, case, name, form, marks=[pytest.mark.quick] * case.quick)
        for case in inputs
        for name in passes
        for form in (forms(case) if callable(forms) else forms)
    ]


def choose(form, passes, parameters=(), **functions):
    """The function to time: one of `functions`, compiled and with its backward pass if asked."""
    if form == "copy":
        return lambda x: [part.detach().clone() for part in (x if isinstance(x, list) else [x])]
    eager = functions[form.removesuffix("_compiled")]
    # Inside a function, as in a model: a compiled module has wrappers that a baseline would not.
    function = torch.compile(lambda x: eager(x)) if form.endswith("_compiled") else eager
    if passes == "forward":
        return torch.no_grad()(function)

    def forward_and_backward(x):
        output = function(x)
        return torch.autograd.grad(
            output, [*(x if isinstance(x, list) else [x]), *parameters], output.detach()
        )

    return forward_and_backward


def title(layer, case, passes):
    return f"{layer}: {case}, {'forward and backward' if passes == 'backward' else 'forward'}"


def ffa_rows(similarity, passes):
    def forms(case):
        if 4 * case.batch * case.side**4 <= _MAX_MATRIX_BYTES:
            return [*FORMS, "indexing"]
        # These need the N x N matrix, which does not fit.
        return [form for form in WITHOUT_PAPER if similarity != "l2" or not form.startswith("best")]

    return rows(cases.FFA, passes, forms, prefix=[similarity])


@pytest.mark.parametrize(
    ("similarity", "case", "passes", "form"),
    # Scores carry no gradient, so one scorer shows the backward pass of all three.
    [*ffa_rows("cosine", ["forward"]), *ffa_rows("distance", PASSES), *ffa_rows("l2", ["forward"])],
    ids=str,
)
def test_ffa(measure, similarity, case, passes, form):
    def baseline(score, keep_top=baselines.keep_top):
        def select(x):
            tokens = x.flatten(2).mT
            # Half precision is the faster on a GPU, where only L2 and cdist need more; on a CPU, the slower.
            half_serves = ON_GPU and similarity != "l2" and score is not baselines.distance_matrix
            return keep_top(tokens, score(tokens.detach() if half_serves else tokens.detach().float()), K)

        return select

    paper, best = map(baseline, SCORERS[similarity])
    indexing = baseline(SCORERS[similarity][1], baselines.keep_top_by_indexing)
    function = choose(form, passes, ours=FFA(K, similarity), paper=paper, best=best, indexing=indexing)
    measure(title(f"FFA, {similarity}", case, passes), function, case.inputs(passes == "backward"))


def jigsaw_forms(case):
    if case.side % GRID:  # einops and kornia need whole tiles
        return [form for form in FORMS if not form.startswith("best")]
    return FORMS if case.dtype == "uint8" else [*FORMS, "kornia"]


@pytest.mark.parametrize(
    ("case", "passes", "form"),
    [
        *rows(cases.JIGSAW, ["forward"], jigsaw_forms),
        # The paper's authors shuffle outside the autograd graph.
        *rows(cases.JIGSAW[:1], ["backward"], [*WITHOUT_PAPER, "kornia"]),
    ],
    ids=str,
)
def test_jigsaw(measure, clock, case, passes, form):
    functions = {
        "ours": JigsawShuffle(GRID),
        "paper": partial(baselines.jigsaw_by_swaps, grid=GRID),
        "best": partial(baselines.jigsaw_by_einops, grid=GRID),
    }
    if form == "kornia":
        if clock == "device":
            pytest.skip("kornia draws its permutation on the host, which a CUDA graph cannot record")
        functions[form] = pytest.importorskip("kornia.augmentation").RandomJigsaw((GRID, GRID), p=1.0)
    function = choose(form, passes, **functions)
    measure(title("JigsawShuffle", case, passes), function, case.inputs(passes == "backward"))


@pytest.mark.parametrize(("case", "passes", "form"), rows(cases.HEAD, PASSES, FORMS), ids=str)
def test_norm_relu_max(measure, case, passes, form):
    """The end of PMGStageHead. The convolutions before it are the same in every implementation."""
    backward = passes == "backward"
    kind = NormReluMax if form.startswith("ours") else torch.nn.BatchNorm2d
    norm = kind(case.channels, device=DEVICE).train(backward)
    function = choose(
        form,
        passes,
        list(norm.parameters()),
        ours=norm,
        paper=lambda x: F.max_pool2d(norm(x).relu_(), case.side),
        best=lambda x: (norm(x).flatten(2).max(2).values if backward else norm(x).amax((2, 3))).relu(),
    )
    measure(title("NormReluMax", case, passes), function, case.inputs(backward))


@pytest.mark.parametrize(("case", "passes", "form"), rows(cases.HSFA, PASSES, FORMS), ids=str)
def test_hsfa(measure, case, passes, form):
    stages = [case._replace(channels=case.channels * n, side=case.side // n) for n in (1, 2, 4)]
    inputs = zip(*(stage.inputs(passes == "backward") for stage in stages), strict=False)
    function = choose(
        form,
        passes,
        ours=HSFA(),
        paper=lambda maps: torch.cat([F.adaptive_max_pool2d(x, 1).flatten(1) for x in maps], 1),
        best=lambda maps: torch.cat([x.amax((2, 3)) for x in maps], 1),
    )
    measure(title("HSFA", case, passes), function, [list(maps) for maps in inputs])


@pytest.mark.parametrize(("case", "passes", "form"), rows(cases.POOL, PASSES, WITHOUT_PAPER), ids=str)
def test_gem_pool(measure, case, passes, form):
    layer = GeMPool().to(DEVICE)
    best = partial(baselines.gem, p=layer.p)
    function = choose(form, passes, list(layer.parameters()), ours=layer, best=best)
    measure(title("GeMPool", case, passes), function, case.inputs(passes == "backward"))


@pytest.mark.parametrize(("case", "passes", "form"), rows(cases.POOL, PASSES, WITHOUT_PAPER), ids=str)
def test_covariance_pool(measure, case, passes, form):
    inputs = case.inputs(passes == "backward")
    layer = CovariancePool(case.channels).to(inputs[0])
    best = partial(baselines.covariance_root, project=layer.project)
    function = choose(form, passes, list(layer.parameters()), ours=layer, best=best)
    measure(title("CovariancePool", case, passes), function, inputs)


@pytest.mark.parametrize(("case", "passes", "form"), rows(cases.CROP, ["forward"], WITHOUT_PAPER), ids=str)
def test_focus_crop(measure, case, passes, form):
    """Every implementation finds its boxes by our rule."""
    layer, scores = FocusCrop(case.side // 2), torch.randn(case.batch, 16, 16, device=DEVICE) ** 3
    function = choose(
        form,
        passes,
        ours=lambda images: layer(images, scores),
        best=lambda images: baselines.crop_by_grid_sample(images, layer.boxes(scores), case.side // 2),
    )
    measure(title("FocusCrop", case, passes), function, case.inputs())
