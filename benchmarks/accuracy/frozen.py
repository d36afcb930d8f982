"""TransIFC's head on a frozen backbone's cached maps: the ablations that a CPU can afford at 448 px."""

import torch
from torch import nn

from benchmarks.accuracy.focus import BoxShare
from benchmarks.cases import DEVICE
from fgvc_layers import TrainStep
from fgvc_layers.workflow.batches import Normalise, Photos, make_loader

_maps = {}


class _Head(nn.Module):
    """All that comes after FFA and HSFA, which have no parameters and so need run only once."""

    def __init__(self, model):
        super().__init__()
        self.widths, self.norms, self.head = model.branch_widths, model.norms, model.head

    def forward(self, branches):
        pairs = zip(self.norms, branches.split(self.widths, dim=1), strict=True)
        return self.head(torch.cat([norm(branch) for norm, branch in pairs], dim=1))


@torch.no_grad()
def _branches(model, photos):
    key = model.factory_args["backbone"], model.backbone.input_size, tuple(photos.paths)
    if key not in _maps:
        batches = (Normalise(model)(images) for images, _ in make_loader(photos, 4, DEVICE))
        _maps[key] = [[stage.half().cpu() for stage in model.backbone(images)] for images in batches]
    pooled = (model.pool_stages([stage.to(DEVICE).float() for stage in maps]) for maps in _maps[key])
    return torch.cat([torch.cat(branches, dim=1) for branches in pooled]), torch.tensor(photos.targets).to(
        DEVICE
    )


def run_frozen(model, recipe, photos, data):
    train, held_out = (Photos(model, *photos.numbered(split)) for split in (photos.train, photos.val))
    features, labels = _branches(model.to(DEVICE).eval(), train)
    boxes = BoxShare(model, held_out, data)
    held_out_features, held_out_labels = _branches(model, held_out)

    head, optimizer = _Head(model).train(), recipe.make_optimizer(model)
    step = TrainStep(head, optimizer, criterion=recipe.make_criterion())
    orders = (torch.randperm(len(labels)) for _ in range(recipe.epochs))
    batches = [batch for order in orders for batch in order.split(recipe.batch_size)]
    rates = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: recipe.lr_factor(done, len(batches)))
    for batch in batches:
        step(features[batch], labels[batch])
        rates.step()
    right = head.eval()(held_out_features).argmax(1) == held_out_labels
    return {"top1": 100 * right.float().mean().item(), **boxes.shares()}
