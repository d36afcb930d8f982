import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from fgvc_layers import JigsawShuffle


def numbered(batch):
    return torch.arange(4).view(1, 1, 2, 2).expand(batch, -1, -1, -1)


def test_draws_all_24_layouts_uniformly():
    _, counts = JigsawShuffle(2)(numbered(24_000)).unique(dim=0, return_counts=True)
    assert len(counts) == 24
    assert ((counts - 1000) ** 2 / 1000).sum() < 50  # chi-squared, 23 degrees of freedom: p = 0.001


def test_p_is_each_samples_chance():
    changed = (JigsawShuffle(2, p=0.25)(numbered(20_000)) != numbered(1)).flatten(1).any(1)
    assert changed.float().mean() == pytest.approx(0.25 * 23 / 24, abs=0.01)


def test_same_on_batch(device):
    images = torch.arange(64, device=device).view(1, 1, 8, 8).repeat(5, 1, 1, 1)
    shuffled = JigsawShuffle(4, same_on_batch=True)(images)
    assert (shuffled == shuffled[0]).all()
    assert not torch.equal(shuffled, images)


def test_follows_torchs_seed_and_takes_one_image():
    image, layer = torch.randn(3, 12, 12), JigsawShuffle((3, 4))
    results = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(layer(image))
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])


def test_draws_afresh_when_compiled():
    compiled, images = (
        torch.compile(JigsawShuffle(4), fullgraph=True, backend="aot_eager"),
        torch.randn(2, 1, 8, 8),
    )
    assert not torch.equal(compiled(images), compiled(images))


def test_is_the_identity_in_eval_mode():
    images = torch.randn(2, 3, 8, 8)
    assert JigsawShuffle(4).eval()(images) is images


@pytest.mark.parametrize(("args", "error"), [((0,), ValueError), ((2.5,), TypeError), ((2, 1.5), ValueError)])
def test_bad_options(args, error):
    with pytest.raises(error, match=f"got {args[-1]}"):
        JigsawShuffle(*args)


@pytest.mark.parametrize("training", [True, False])
def test_in_torchvisions_compose(training):
    image, shuffle = tv_tensors.Image(torch.randn(3, 8, 8)), JigsawShuffle(4).train(training)
    shuffled, label = v2.Compose([shuffle, v2.Identity()])(image, 7)
    assert (type(shuffled), label, torch.equal(shuffled, image)) == (tv_tensors.Image, 7, not training)
    with pytest.raises(TypeError, match="got a Mask too"):
        shuffle(image, tv_tensors.Mask(torch.zeros(8, 8)))
