"""From photos to batches: bytes on the host, normalised floats on the device."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from timm.data import create_transform, resolve_model_data_config
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2 as transforms

from fgvc_layers.layers.checks import check_choice, check_count
from fgvc_layers.models import Classifier
from fgvc_layers.training import Recipe
from fgvc_layers.workflow.data.files import Photo
from fgvc_layers.workflow.data.images import open_photo
from fgvc_layers.workflow.data.splits import digest_of

_CROP_PADDING = 8  # pixels, as in the PMG authors' training
_CROP_STRETCH = 1.18  # the most by which a training crop's shape departs from the photo's
_MAX_WORKERS = 12
_MAX_ASPECT = 32


class Photos(Dataset[tuple[Tensor, Any]]):
    """Items are a uint8 photo (C, H, W), cropped as timm would, and "" or the reason it is unreadable."""

    def __init__(self, model: Classifier, paths: Sequence[Photo]) -> None:
        self.paths = paths
        self.config = resolve_model_data_config(model)
        check_choice("in_chans, to read photos,", channels := self.config["input_size"][0], (1, 3))
        self.mode = "RGB" if channels == 3 else "L"
        self.resized_side = round(max(self.config["input_size"][1:]) / self.config["crop_pct"])
        self.transform: Callable[[Image.Image], Any] = create_transform(**self.config, normalize=False)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: Any) -> tuple[Tensor, Any]:
        try:  # down to this side, decoding a JPEG at a fraction of its size hardly changes the result
            return self.transform(self.read(index, self.resized_side * 3 // 2)), ""
        except ValueError as error:
            position = "" if isinstance(self.paths[index], Path) else f" (photo {index})"
            return torch.zeros(self.config["input_size"], dtype=torch.uint8), f"{error}{position}"

    def __getitems__(self, indices: Sequence[Any]) -> list[tuple[Tensor, Any]]:
        return list(_on_every_core(self.__getitem__, indices))

    def read(self, index: int, min_side: int) -> Image.Image:
        photo = open_photo(self.paths[index], min_side)
        if self.config["crop_mode"] == "center" and max(photo.size) > _MAX_ASPECT * min(photo.size):
            # Resizing a whole strip by its short side would take gigabytes, and only its middle is seen.
            left, top = (max(side - _MAX_ASPECT * min(photo.size), 0) // 2 for side in photo.size)
            photo = photo.crop((left, top, photo.width - left, photo.height - top))
        return photo if photo.mode == self.mode else photo.convert(self.mode)

    def resized_size(self, photo: Image.Image) -> tuple[float, float]:
        """The (height, width) that a photo is resized to, before the model's input is cropped from it."""
        height, width = (side / self.config["crop_pct"] for side in self.config["input_size"][1:])
        if self.config["crop_mode"] == "squash":
            return height, width
        scale = max(height / photo.height, width / photo.width)
        return scale * photo.height, scale * photo.width

    def crop_box(self, photo: Image.Image) -> tuple[float, float, float, float]:
        """The part of a photo that the model sees: (left, top, right, bottom) in its pixels."""
        resized_height, resized_width = self.resized_size(photo)
        height, width = self.config["input_size"][1:]
        left = photo.width * (1 - width / resized_width) / 2
        top = photo.height * (1 - height / resized_height) / 2
        return left, top, photo.width - left, photo.height - top


class AugmentedPhotos(Photos):
    """Photos augmented as the recipe says, indexed by the (index, seed) pairs of `epoch_draws`."""

    def __init__(self, model: Classifier, paths: list[Path], targets: list[int], recipe: Recipe) -> None:
        super().__init__(model, paths)
        self.targets, self.recipe = targets, recipe

    def __getitems__(self, draws: Sequence[Any]) -> list[tuple[Tensor, int]]:
        photos = _on_every_core(lambda draw: self.read(draw[0], self.resized_side), draws)
        # One at a time, since torchvision draws from the global generator.
        pairs = zip(photos, draws, strict=True)
        return [(self._augment(photo, seed), self.targets[index]) for photo, (index, seed) in pairs]

    def _augment(self, photo: Image.Image, seed: int) -> Tensor:
        size = self.config["input_size"][1:]
        interpolation = transforms.InterpolationMode(self.config["interpolation"])
        if self.recipe.min_crop_area:
            shape = photo.width / photo.height if self.config["crop_mode"] == "squash" else size[1] / size[0]
            shapes = (shape / _CROP_STRETCH, shape * _CROP_STRETCH)
            crop = [transforms.RandomResizedCrop(size, (self.recipe.min_crop_area, 1), shapes, interpolation)]
        else:
            resized = [round(side) for side in self.resized_size(photo)]
            crop = [transforms.Resize(resized, interpolation), transforms.RandomCrop(size, _CROP_PADDING)]
        # To a tensor first: torch resizes bytes in a third of Pillow's time.
        steps = [transforms.PILToTensor(), *crop, transforms.RandomHorizontalFlip(0.5 * self.recipe.flip)]
        if self.recipe.trivial_augment:
            steps.append(transforms.TrivialAugmentWide(interpolation=transforms.InterpolationMode.BILINEAR))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return transforms.Compose(steps)(photo)


def _on_every_core(function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
    """`map` in threads, which Pillow lets run in parallel, holding one large photo a thread at most."""
    count = torch.get_num_threads()
    with ThreadPoolExecutor(count) as threads:
        for start in range(0, len(items), count):
            yield from list(threads.map(function, items[start : start + count]))


def epoch_draws(count: int, seed: int, epoch: int) -> list[tuple[int, int]]:
    """Shuffled (index, seed) pairs, which give a resumed run the same crops, with any number of workers."""
    generator = torch.Generator().manual_seed(derive_seed(seed, "order", epoch))
    order = torch.randperm(count, generator=generator).tolist()
    return list(zip(order, torch.randint(2**62, (count,), generator=generator).tolist(), strict=True))


def derive_seed(*parts: object) -> int:
    return int(digest_of(parts), 16)


def make_loader(
    photos: Any, batch_size: int, device: torch.device, workers: int | None = None, **options: Any
) -> DataLoader:
    check_count("batch_size", batch_size)
    if workers is None:
        # Where the CPU does the arithmetic too, workers would only compete with it.
        cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        workers = 0 if device.type == "cpu" else min(cores, _MAX_WORKERS, len(photos) // batch_size // 2)
    return DataLoader(
        photos,
        batch_size,
        num_workers=check_count("workers", workers, minimum=0),
        persistent_workers=workers > 0,
        # Any other start method imports torch again in each worker, for seconds and 700 MB.
        multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # or starting an epoch would draw from the model's generator
        **options,
    )


def read_ahead(batches: Iterable[Any]) -> Iterator[Any]:
    """Make each batch in another thread, while the caller works on the one before."""
    remaining = iter(batches)
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, remaining, None)
        while (batch := coming.result()) is not None:
            coming = thread.submit(next, remaining, None)
            yield batch


class Normalise:
    """Turns a batch of bytes into the model's input, on the model's device."""

    def __init__(self, model: Classifier) -> None:
        like, config = next(model.parameters()), model.pretrained_cfg
        statistics = like.new_tensor([config["mean"], config["std"]], dtype=torch.float32)
        (self.mean, self.std), self.dtype = statistics.view(2, -1, 1, 1) * 255, like.dtype

    def __call__(self, images: Tensor) -> Tensor:
        images = images.to(self.mean.device, non_blocking=self.mean.is_cuda)
        images = images.contiguous(memory_format=torch.channels_last)
        return (images - self.mean).div_(self.std).to(self.dtype)
