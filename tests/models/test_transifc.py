import copy

import pytest
import torch
import torch.nn.functional as F

from tests import references
from tests.tiny import build


def top(stage, k, similarity):
    tokens = stage.flatten(2).mT
    order = references.scores(tokens, similarity).topk(k).indices
    return torch.stack([sample[row] for sample, row in zip(tokens, order, strict=True)])


def maxima(maps):
    return [stage.amax((2, 3)) for stage in maps]


FORMS = {
    "averaged": ({"k": 3}, lambda m: [*maxima(m[:3]), top(m[3], 3, "distance").mean(1), m[3].mean((2, 3))]),
    "literal": (
        {"k": 3, "similarity": "cosine", "reduce": "flatten", "last_average": False, "branch_norm": False},
        lambda m: [*maxima(m[:3]), top(m[3], 3, "cosine").flatten(1)],
    ),
    "ffa alone": (
        {"k": 2, "similarity": "l2", "hsfa": False, "last_average": False},
        lambda m: [top(m[3], 2, "l2").mean(1)],
    ),
    "hsfa alone": ({"ffa": False, "last_average": False}, maxima),
    "neither": ({"ffa": False, "hsfa": False}, lambda m: [m[3].mean((2, 3))]),
    "pooled to a grid": (
        {"ffa": False, "pool": "avg", "pool_size": 2},
        lambda m: [*(F.adaptive_avg_pool2d(stage, 2).flatten(1) for stage in m[:3]), m[3].mean((2, 3))],
    ),
    "plus": (
        {"pool": "ffa", "k": [9, 7, 5, 3], "last_average": False},
        lambda m: [top(stage, k, "distance").mean(1) for stage, k in zip(m, [9, 7, 5, 3], strict=True)],
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_its_definition(form):
    options, branches_of = FORMS[form]
    options = {"residual": False, **options}
    model, images = build("transifc", "swin", img_size=96, **options).eval(), torch.randn(2, 3, 96, 96)
    branches = branches_of(model.backbone(images))
    if options.get("branch_norm", True):
        branches = [F.layer_norm(branch, branch.shape[1:]) for branch in branches]
    torch.testing.assert_close(
        model.forward_features(images), torch.cat(branches, dim=1), rtol=1e-4, atol=1e-4
    )
    assert model(images).shape == (2, 5)


def test_the_default_k_fits_any_size_and_a_given_one_must():
    # The stages have 576, 144, 36 and 9 tokens.
    assert build("transifc_plus", img_size=96).factory_args["k"] == [30, 29, 8, 2]
    for as_in_the_paper in ({"last_average": False}, {"reduce": "flatten"}):
        assert build("transifc_plus", img_size=96, **as_in_the_paper).factory_args["k"] == [30, 30, 30, 9]
    assert [build("transifc", img_size=side).ffa.k for side in (32, 224, 448)] == [1, 10, 30]
    small = torch.randn(2, 3, 32, 32)
    assert build("transifc", img_size=224)(small).shape == (2, 5)
    with pytest.raises(ValueError, match="exceed the 9 tokens of stage 3.*got 30"):
        build("transifc", img_size=96, k=30)
    with pytest.raises(ValueError, match="k=30"):
        build("transifc", img_size=224, k=30)(small)
    with pytest.raises(ValueError, match="each of the 4 stages"):
        build("transifc_plus", k=[1, 2])


def test_the_learnable_position_starts_at_zero_and_learns_as_a_new_layer():
    model, images = build("transifc", "swin").eval(), torch.randn(2, 3, 64, 64)
    without = build("transifc", "swin", pos_embed="none").eval()
    assert without.load_state_dict(model.state_dict(), strict=False).unexpected_keys == [
        "backbone.net.patch_embed.added_position"
    ]
    assert torch.equal(model(images), without(images))

    copied = copy.deepcopy(model)
    position = copied.backbone.net.patch_embed.added_position
    assert any(position is parameter for parameter in copied.parameter_groups(0, 1)[1]["params"])
    position.data.normal_()
    assert not torch.equal(copied(images), without(images))
    assert torch.equal(model(images), without(images))


def test_the_sine_position_varies_by_row_and_by_column():
    projection = build("transifc", "swin", img_size=(64, 96), pos_embed="sine").backbone.net.patch_embed
    images = torch.randn(1, 3, 64, 96)
    added = (projection(images) - projection.forward(images))[0]
    torch.testing.assert_close(added[:, 5, 0], torch.arange(16.0).sin())
    torch.testing.assert_close(added[7, :, 3], torch.arange(24.0).sin())


@pytest.mark.parametrize("backbone", ["resnet", "vit"])
def test_no_position_where_it_does_not_belong(backbone):
    assert build("transifc", backbone).factory_args["pos_embed"] == "none"
    with pytest.raises(ValueError, match="needs a backbone with a patch projection"):
        build("transifc", backbone, pos_embed="learnable")


@pytest.mark.parametrize("backbone", ["resnet", "swin", "vit"])
def test_starts_as_the_backbones_own_classifier_and_the_branches_then_add(backbone):
    model, images = build("transifc", backbone, img_size=56).eval(), torch.randn(2, 3, 56, 56)
    alone = model.fc(model.backbone.net(images))
    torch.testing.assert_close(model(images), alone)
    F.cross_entropy(model(images), torch.arange(2)).backward()
    model.head.fc.weight.data -= model.head.fc.weight.grad
    assert not torch.allclose(model(images), alone)
    torch.testing.assert_close(model.named_logits(model.forward_features(images))["backbone"], alone)


def test_k_need_not_fit_where_nothing_selects():
    assert build("transifc", ffa=False, k=30)(torch.randn(2, 3, 64, 64)).shape == (2, 5)
    assert build("transifc_plus", ffa=False, k=16)(torch.randn(2, 3, 64, 64)).shape == (2, 5)
    with pytest.raises(ValueError, match="exceed the 16 tokens of stage 2"):
        build("transifc_plus", ffa=False, k=17)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pool": "ffa", "pool_size": 3}, "pool_size is for 'max' and 'avg', got 3"),
        ({"similarity": "dot", "ffa": False}, "similarity must be one of"),
        ({"reduce": "none"}, "reduce must be one of"),
        ({"shrink_k": "yes"}, "shrink_k must be one of"),
        ({"drop_rate": 2}, "drop_rate must be from 0 to 1"),
        ({"residual": True, "last_average": False}, "needs last_average"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        build("transifc", **options)
