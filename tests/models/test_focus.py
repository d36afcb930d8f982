import torch
import torch.nn.functional as F

from tests.tiny import build


def test_the_second_look_is_the_subject_in_full_detail():
    model, seen = build("focus", "swin", img_size=256, stages=[0]).eval(), []
    model.backbone.net.patch_embed.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    images = torch.zeros(1, 3, 256, 256)
    images[:, 0, 128:, :128] = 1 + torch.eye(2).repeat(64, 64)  # too fine for the first look
    model(images)
    first, second = seen
    torch.testing.assert_close(first, F.avg_pool2d(images, 2))
    assert second.shape == first.shape
    assert (second[:, 0] > 0).float().mean() > 0.95
    assert second[:, 0, 8:-8, 8:-8].std() > 0.1


def test_both_looks_train_the_backbone():
    model, images = build("focus"), torch.randn(2, 3, 64, 64)
    features = model.eval().forward_features(images)
    looks = model.named_logits(features)
    torch.testing.assert_close(model(images), sum(looks.values()))
    for logits in looks.values():
        (gradient,) = torch.autograd.grad(logits.sum(), model.backbone.net.conv1[0].weight, retain_graph=True)
        assert gradient.abs().max() > 0
