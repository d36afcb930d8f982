import pytest
import torch
from torch import nn

from benchmarks.baselines import AuthorsPMG
from fgvc_layers import from_official_pmg
from tests.references import assert_near
from tests.tiny import build


def test_the_three_ways_to_combine():
    model, images = build("pmg").eval(), torch.randn(2, 3, 64, 64)
    heads = model(images, step="all")
    assert torch.equal(heads, torch.stack([model(images, step=i) for i in range(4)]))
    torch.testing.assert_close(model(images), heads.mean(0))
    model.combine = "probs"
    torch.testing.assert_close(model(images), heads.softmax(2).mean(0).log())
    model.combine = "concat"
    assert torch.equal(model(images), heads[3])


@pytest.mark.parametrize("step", range(4))
def test_a_step_runs_only_what_its_head_needs(step):
    model, ran = build("pmg"), set()
    for module in model.modules():
        if isinstance(module, (nn.Conv2d, nn.Linear)):
            module.register_forward_hook(lambda module, *_: ran.add(module))
    model(torch.randn(2, 3, 64, 64), step=step).sum().backward()
    assert all(module.weight.grad is not None for module in ran)
    assert (model.backbone.net.layer4[0].conv1 in ran) == (step >= 2)


def test_a_model_never_shuffles_its_input():
    model, images = build("pmg"), torch.randn(4, 3, 64, 64)
    assert torch.equal(model(images, step=0), model(images, step=0))


@pytest.mark.parametrize("num_stages", [1, 5])
def test_other_numbers_of_stages(num_stages):
    assert len(build("pmg", num_stages=num_stages)(torch.randn(2, 3, 64, 64), step="all")) == num_stages + 1


@pytest.mark.parametrize("step", [4, -1, "last"])
def test_bad_step(step):
    with pytest.raises(ValueError, match=f"step must be one of.*got {step!r}"):
        build("pmg")(torch.randn(2, 3, 64, 64), step=step)


def test_the_authors_weights_give_the_authors_outputs():
    theirs = AuthorsPMG(7).eval()
    for norm in theirs.modules():
        if isinstance(norm, (nn.BatchNorm1d, nn.BatchNorm2d)):
            norm.weight.data.normal_(0.5, 0.5)
            norm.running_mean.normal_(0, 0.1)
    ours = from_official_pmg({f"module.{name}": tensor for name, tensor in theirs.state_dict().items()})
    images = torch.randn(2, 3, 96, 96)
    with torch.no_grad():
        assert_near(ours(images, step="all"), torch.stack(theirs(images)), 1e-5)
    assert ours.pretrained_cfg["mean"] == ours.pretrained_cfg["std"] == (0.5, 0.5, 0.5)


def test_other_weights_are_refused():
    with pytest.raises(ValueError, match="authors' PMG.*'weight'"):
        from_official_pmg(nn.Linear(2, 2).state_dict())
