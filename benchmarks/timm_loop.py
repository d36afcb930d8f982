"""What a user would write with timm alone: a fine-tuning loop, a linear probe, and a loop that predicts.

python -m benchmarks.timm_loop SAVED_MODEL FOLDER [--bf16]    # prints each photo's class
"""

import os
import sys
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

BACKBONE = "vit_small_patch14_reg4_dinov2.lvd142m"
DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
EPOCHS, BATCH, HEAD_RATE = 4, 16, 1e-3
PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5)
# As many as `train` takes; small photos take a CPU little time to decode.
WORKERS = 0 if DEVICE.type == "cpu" else min(os.cpu_count(), 12)


class Photos(Dataset):
    """(path, class number) pairs. Like ours, it shows the whole photo, which gains points on cars."""

    def __init__(self, samples, side, augment=False):
        bicubic = transforms.InterpolationMode.BICUBIC
        crop = transforms.RandomResizedCrop(side, (0.5, 1), (3 / 4, 2), bicubic)
        steps = (
            [crop, transforms.RandomHorizontalFlip()]
            if augment
            else [transforms.Resize((side, side), bicubic)]
        )
        normalise = transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
        self.samples, self.transform = samples, transforms.Compose([*steps, transforms.ToTensor(), normalise])

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        return self.transform(Image.open(path).convert("RGB")), label


def create(classes, side):
    return timm.create_model(BACKBONE, pretrained=True, num_classes=classes, img_size=side).to(DEVICE)


def fine_tune(model, samples, side, rate, half):
    """AdamW with a warm-up and a cosine, yielding each epoch's number. `rate` is the backbone's."""
    loader = DataLoader(Photos(samples, side, augment=True), BATCH, shuffle=True, num_workers=WORKERS)
    body = [parameter for name, parameter in model.named_parameters() if not name.startswith("head.")]
    groups = [{"params": body}, {"params": model.head.parameters()}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, [rate, HEAD_RATE], EPOCHS * len(loader), pct_start=0.1, cycle_momentum=False
    )
    for epoch in range(1, EPOCHS + 1):
        model.train()
        for images, labels in loader:
            with torch.autocast(DEVICE.type, half, enabled=half is not None):
                loss = F.cross_entropy(model(images.to(DEVICE)), labels.to(DEVICE))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        yield epoch


@torch.no_grad()
def outputs(model, samples, side, half, workers=WORKERS):
    model.eval()
    with torch.autocast(DEVICE.type, half, enabled=half is not None):
        loader = DataLoader(Photos(samples, side), BATCH, num_workers=workers)
        return torch.cat([model(images.to(DEVICE)).float().cpu() for images, _ in loader])


def top1(model, samples, side, half):
    return per_cent_right(outputs(model, samples, side, half), labels_of(samples))


def labels_of(samples):
    return torch.tensor([label for _, label in samples])


def per_cent_right(logits, labels):
    return 100 * (logits.argmax(1) == labels).double().mean().item()


def logistic_regression(x, y, penalty):
    layer = torch.nn.Linear(x.shape[1], int(y.max()) + 1)
    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=100, line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        value = F.cross_entropy(layer(x), y) + penalty * layer.weight.square().sum()
        value.backward()
        return value.detach()

    optimizer.step(loss)
    return layer


def probe(backbone, samples, test, side, half):
    """The top-1 of logistic regression on standardised features. A fifth of `samples` picks its penalty."""
    x, y = outputs(backbone, samples, side, half), labels_of(samples)
    held = torch.arange(len(samples)) % 5 == 0
    mean, std = x.mean(0), x.std(0) + 1e-6
    x, unseen = (x - mean) / std, (outputs(backbone, test, side, half) - mean) / std
    penalty = max(
        PENALTIES, key=lambda p: per_cent_right(logistic_regression(x[~held], y[~held], p)(x[held]), y[held])
    )
    return per_cent_right(logistic_regression(x, y, penalty)(unseen), labels_of(test))


if __name__ == "__main__":
    import fgvc_layers  # noqa: F401 (it registers the saved model's architecture)

    saved = timm.create_model(f"local-dir:{sys.argv[1]}", pretrained=True).to(DEVICE)
    found = [(path, 0) for path in sorted(Path(sys.argv[2]).rglob("*.jpg"))]
    half = torch.bfloat16 if "--bf16" in sys.argv else None
    workers = min(os.cpu_count(), len(found) // BATCH)
    print(*outputs(saved, found, saved.pretrained_cfg["input_size"][1], half, workers).argmax(1).tolist())
