"""Models and photo sets small enough for a test."""

import json

import numpy as np
import timm
import torch
from PIL import Image

from fgvc_layers import load, save
from fgvc_layers.models import METHODS as REGISTERED

METHODS = list(REGISTERED)
BACKBONES = {
    "resnet": ("test_resnet", {}),
    "convnext": ("test_convnext", {}),
    "efficientnet": ("test_efficientnet", {}),
    "vgg": ("vgg11_bn", {"mlp_ratio": 0.01}),
    "swin": (
        "swin_tiny_patch4_window7_224",
        {"embed_dim": 12, "depths": [2, 1, 1, 1], "num_heads": [1, 2, 2, 2]},
    ),
    "vit": ("vit_small_patch14_reg4_dinov2", {"embed_dim": 24, "depth": 8, "num_heads": 2}),
}
COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}


def settings(method, backbone="resnet", img_size=64):
    name, args = BACKBONES[backbone]
    widths = {"hidden_channels": 8, "feature_dim": 16} if method == "pmg" else {}
    return {
        "backbone": name,
        "backbone_args": args,
        "img_size": img_size,
        "pretrained_backbone": False,
        **widths,
    }


def build(method, backbone="resnet", num_classes=5, img_size=64, **options):
    return REGISTERED[method].factory(
        num_classes=num_classes, **settings(method, backbone, img_size) | options
    )


def pretrained_vit(folder):
    """Settings for a ViT with saved weights, whose blocks are far from the identity."""
    name, args = BACKBONES["vit"]
    torch.manual_seed(0)
    net = timm.create_model(name, img_size=56, init_values=0.5, **args)
    timm.models.save_for_hf(net, folder, model_args=args, safe_serialization=True)
    return {"backbone": f"local-dir:{folder}", "img_size": 56}


def edit_saved_args(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config["model_args"])
    (folder / "config.json").write_text(json.dumps(config))


def reopenings(folder):
    """The saved model through `load`, through timm, and after saving it again."""
    save(load(folder), folder / "again")
    return (
        load(folder),
        timm.create_model(f"local-dir:{folder}", pretrained=True).eval(),
        load(folder / "again"),
    )


def write_photos(folder, count, colours=COLOURS, seed=0):
    """A class folder of noisy 48 x 40 photos for each colour."""
    rng = np.random.default_rng(seed)
    for name, colour in colours.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = rng.integers(-40, 40, (40, 48, 3)) + colour
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{number}.png")
    return folder


def scene(seed, size=(96, 72)):
    """A smooth picture that resembles no other seed's."""
    coarse = np.random.default_rng(seed).integers(30, 220, (5, 6, 3)).astype(np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def write(picture, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path)
    return path
