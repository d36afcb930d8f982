"""The rows that show what each of the papers' parts earns, on ResNet-18; `benchmarks.accuracy` runs them."""

import torch

from fgvc_layers import FFA, transifc
from fgvc_layers.layers.layout import as_tokens


class RandomTokens(FFA):
    """FFA's control: the mean of as many tokens, drawn at random."""

    def forward(self, x):
        tokens = as_tokens(x)
        kept = torch.rand(tokens.shape[:2]).topk(self.k).indices.to(x.device)
        return tokens.take_along_dim(kept[:, :, None], dim=1).mean(1)


def transifc_random(backbone="resnet18", num_classes=1000, **options):
    model = transifc(backbone, num_classes, **options)
    model.ffa = RandomTokens(model.ffa.k)
    return model


PARTS = {
    "plain": {"method": "plain"},
    "pmg, joint": {"method": "pmg", "schedule": "joint"},
    "pmg, rotate": {"method": "pmg", "schedule": "rotate"},
    "pmg, paper": {"method": "pmg", "schedule": "paper"},
    "pmg, paper, no jigsaw": {"method": "pmg", "schedule": "paper", "jigsaw": False},
    "transifc": {"method": "transifc"},
    "transifc, no FFA": {"method": "transifc", "ffa": False},
    "transifc, no HSFA": {"method": "transifc", "hsfa": False},
    "transifc, no HSFA, random tokens": {"method": "transifc_random", "hsfa": False},
}
