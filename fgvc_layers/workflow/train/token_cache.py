"""The tokens that enter a model's top blocks, kept so that fine-tuning those needs no other layer."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from torch import Tensor, nn
from torch.utils.data import Dataset

from fgvc_layers.models import Classifier
from fgvc_layers.models.probe import recording
from fgvc_layers.training.update import autocast_to
from fgvc_layers.workflow.data.fingerprints import Fingerprints
from fgvc_layers.workflow.inference import FeatureReader
from fgvc_layers.workflow.progress import progress

MOST_BYTES_IN_MEMORY = 2**29


class TokenCache(nn.Module):
    """Holds float16 tokens (looks, N, C) for each of `photos`, and is the model that runs from such tokens.

    A large cache moves to a nameless file on the disk of `out`, which even a killed run cannot leave behind.
    Its owner closes `file`.
    """

    def __init__(self, reader: FeatureReader, photos: Fingerprints, out: Path) -> None:
        super().__init__()
        self.model: Classifier = reader.model
        self.reader, self.photos, self.rows = reader, photos, {x: i for i, x in enumerate(photos.digests)}
        self.top: Any = self.model.backbone.top_blocks
        self.prefix = self.model.backbone.net.num_prefix_tokens
        self.looks = self.model.num_features // self.model.backbone.num_features
        self.disk = next(folder for folder in (out.resolve() / "file").parents if folder.exists())
        self.file = SpooledTemporaryFile(MOST_BYTES_IN_MEMORY, dir=str(self.disk))  # noqa: SIM115

    def fill(self) -> Fingerprints:
        """Run the whole model on every photo, and return them with their features."""
        block, features = self.top.tuned(self.model.backbone.net)[0], torch.empty(0)
        with recording([block], lambda layer, inputs, output: inputs[0]) as calls:
            for rows, batch in self.reader:
                tokens = torch.stack(calls.pop(block), dim=1).half().cpu()
                if rows[0] == 0:
                    self.shape, features = tokens.shape[1:], torch.empty(len(self.photos), batch.shape[1])
                    self._check_room(len(self.photos) * tokens[0].nbytes)
                features[rows] = batch.float().cpu()
                self.file.write(tokens.numpy().tobytes())
        # Each process needs every photo's tokens, and all must choose the hold-out by the same features.
        return replace(self.photos, features=broadcast_object_list([features.numpy()])[0])

    def _check_room(self, size: int) -> None:
        if size > max(MOST_BYTES_IN_MEMORY, shutil.disk_usage(self.disk).free):
            raise OSError(f"caching tokens needs {size / 1e9:.1f} GB free in {self.disk}; or set tune=all")

    def read(self, digest: str) -> Tensor:
        tokens = torch.empty(self.shape, dtype=torch.float16)
        self.file.seek(self.rows[digest] * tokens.nbytes)
        self.file.readinto(tokens.numpy())
        return tokens

    def to_input(self, tokens: Tensor) -> Tensor:
        return tokens.to(next(self.parameters()))

    def forward_features(self, tokens: Tensor) -> Tensor:
        return self.top.pool_tokens(self.model.backbone.net, tokens.flatten(0, 1)).view(len(tokens), -1)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model.forward_head(self.forward_features(tokens))

    @torch.no_grad()
    def features(self, photos: Fingerprints, label: str) -> Iterator[tuple[slice, Tensor]]:
        """Batches of rows and their features, as `FeatureReader` gives them."""
        for start in progress(range(0, len(photos), size := self.reader.size), label):
            rows = slice(start, start + size)
            tokens = self.to_input(torch.stack([*map(self.read, photos.digests[rows])]))
            with autocast_to(self.reader.dtype, tokens.device):
                features = self.forward_features(tokens)
            yield rows, features


@dataclass
class HalfOfTheTokens(Dataset[tuple[Tensor, int]]):
    """Each photo's prefix tokens and a random half of its patches, indexed by `epoch_draws`."""

    cache: TokenCache
    digests: Any
    targets: list[int]

    def __getitem__(self, draw: tuple[int, int]) -> tuple[Tensor, int]:
        tokens, prefix = self.cache.read(self.digests[draw[0]]), self.cache.prefix
        order = torch.randperm(tokens.shape[1] - prefix, generator=torch.Generator().manual_seed(draw[1]))
        return tokens[:, torch.cat([torch.arange(prefix), prefix + order[::2]])], self.targets[draw[0]]
