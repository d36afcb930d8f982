"""What a user would write in plain PyTorch: the papers' implementations, and the fastest that we know."""

import random

import torch
import torch.nn.functional as F
import torchvision
from einops import rearrange
from torch import nn


def keep_top_by_indexing(tokens, scores, k):
    return tokens[torch.arange(len(tokens), device=tokens.device)[:, None], scores.topk(k).indices]


def keep_top(tokens, scores, k):
    return tokens.gather(1, scores.topk(k).indices[:, :, None].expand(-1, -1, tokens.shape[2]))


def cosine_matrix(tokens):
    units = F.normalize(tokens, dim=2)
    return -(units @ units.mT).sum(2)


def cosine_linear(tokens):
    inverse = 1 / torch.linalg.vector_norm(tokens, dim=2).clamp(min=1e-12)[:, None]
    return -(inverse @ tokens @ tokens.mT * inverse)[:, 0]


def distance_matrix(tokens):
    return torch.cdist(tokens, tokens).square().sum(2)


def distance_linear(tokens):
    return torch.linalg.vector_norm(tokens - tokens.mean(1, keepdim=True), dim=2)


def l2_cdist(tokens):
    inverse = 1 / torch.cdist(tokens, tokens).clamp(min=1e-6)
    inverse.diagonal(dim1=1, dim2=2).zero_()
    return -inverse.sum(2)


def l2_matmul(tokens):
    tokens = tokens - tokens.mean(1, keepdim=True)
    squares = tokens.square().sum(2)
    pairs = torch.baddbmm(squares[:, :, None] + squares[:, None], tokens, tokens.mT, alpha=-2)
    inverse = pairs.clamp_(min=1e-12).rsqrt_()
    inverse.diagonal(dim1=1, dim2=2).zero_()
    return -inverse.sum(2)


def jigsaw_by_swaps(images, grid):
    """The PMG authors' method: each tile in a random order trades places with the first, batch-wide."""
    side = images.shape[2] // grid
    shuffled = images.clone()
    tiles = [
        shuffled[..., y * side : (y + 1) * side, x * side : (x + 1) * side]
        for y in range(grid)
        for x in range(grid)
    ]
    for tile in random.sample(tiles, len(tiles)):
        first = tiles[0].clone()
        tiles[0].copy_(tile.clone())
        tile.copy_(first)
    return shuffled


def jigsaw_by_einops(images, grid):
    tiles = rearrange(images, "b c (y h) (x w) -> b (y x) c h w", y=grid, x=grid)
    order = torch.rand(tiles.shape[:2], device=images.device).argsort()
    tiles = tiles[torch.arange(len(tiles), device=images.device)[:, None], order]
    return rearrange(tiles, "b (y x) c h w -> b c (y h) (x w)", y=grid)


def gem(maps, p):
    return maps.float().clamp(min=1e-6).pow(p).mean((2, 3)).pow(1 / p)


def covariance_root(maps, project, steps=10):
    """iSQRT-COV, as it is usually written."""
    x = project(maps.flatten(2).mT).float()
    x = x - x.mean(1, keepdim=True)
    covariance = x.mT @ x / x.shape[1]
    norm = torch.linalg.matrix_norm(covariance, keepdim=True)
    identity = torch.eye(x.shape[2], device=x.device)
    root, inverse_root = covariance / norm, identity
    for _ in range(steps):
        correction = 0.5 * (3 * identity - inverse_root @ root)
        root, inverse_root = root @ correction, correction @ inverse_root
    rows, columns = torch.triu_indices(*identity.shape, device=x.device)
    return (root * norm.sqrt())[:, rows, columns]


def crop_by_grid_sample(images, boxes, size):
    scale, centre = boxes[:, 2:] - boxes[:, :2], boxes[:, 2:] + boxes[:, :2] - 1
    theta = torch.cat([torch.diag_embed(scale), centre[:, :, None]], dim=2)
    grid = F.affine_grid(theta, (*images.shape[:2], size, size), align_corners=False)
    return F.grid_sample(images.float(), grid, padding_mode="border", align_corners=False)


class _ConvNormRelu(nn.Module):
    def __init__(self, inputs, outputs, size):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False)
        self.bn = nn.BatchNorm2d(outputs, momentum=0.01)

    def forward(self, x):
        return self.bn(self.conv(x)).relu_()


def _classifier(inputs, classes):
    hidden = [nn.BatchNorm1d(inputs), nn.Linear(inputs, 512), nn.BatchNorm1d(512), nn.ELU(inplace=True)]
    return nn.Sequential(*hidden, nn.Linear(512, classes))


class AuthorsPMG(nn.Module):
    """PMG as published, under the authors' parameter names: every head runs at every call."""

    def __init__(self, classes, resnet="resnet50"):
        super().__init__()
        self.features = torchvision.models.get_model(resnet)
        for number, divisor in ((1, 4), (2, 2), (3, 1)):
            channels = self.features.fc.in_features // divisor
            block = nn.Sequential(_ConvNormRelu(channels, 512, 1), _ConvNormRelu(512, 1024, 3))
            self.add_module(f"conv_block{number}", block)
            self.add_module(f"classifier{number}", _classifier(1024, classes))
        self.classifier_concat = _classifier(3 * 1024, classes)

    def forward(self, images):
        net = self.features
        x = net.layer1(net.maxpool(net.relu(net.bn1(net.conv1(images)))))
        features, logits = [], []
        for number, stage in enumerate((net.layer2, net.layer3, net.layer4), 1):
            x = stage(x)
            head_map = getattr(self, f"conv_block{number}")(x)
            features.append(F.max_pool2d(head_map, head_map.shape[2:]).flatten(1))
            logits.append(getattr(self, f"classifier{number}")(features[-1]))
        return [*logits, self.classifier_concat(torch.cat(features, 1))]

    def make_optimizer(self, **options):
        new = [p for name, p in self.named_parameters() if not name.startswith("features.")]
        groups = [{"params": list(self.features.parameters()), "lr": 2e-4}, {"params": new, "lr": 2e-3}]
        return torch.optim.SGD(groups, momentum=0.9, weight_decay=5e-4, **options)


def authors_step(model, optimizer, images, labels, shuffle=jigsaw_by_swaps, autocast_dtype=None):
    """The paper's four updates, with zeroed gradients as in the torch of the authors' day."""
    for head, (grid, weight) in enumerate(((8, 1), (4, 1), (2, 1), (1, 2))):
        optimizer.zero_grad(set_to_none=False)
        with torch.autocast(images.device.type, autocast_dtype, enabled=autocast_dtype is not None):
            loss = weight * F.cross_entropy(
                model(shuffle(images, grid) if grid > 1 else images)[head], labels
            )
        loss.backward()
        optimizer.step()
    return loss.detach()
