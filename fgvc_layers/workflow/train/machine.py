"""How a run computes, and its passes over photos that train nothing."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object

from fgvc_layers.models import Classifier
from fgvc_layers.training.recipes import batch_norms, has_statistics
from fgvc_layers.workflow.data.fingerprints import Fingerprints
from fgvc_layers.workflow.data.loaders import Normalise, Photos, make_loader
from fgvc_layers.workflow.inference import FeatureReader

_PHOTOS_FOR_STATISTICS, _BATCHES_FOR_STATISTICS = 8, 8


@dataclass(frozen=True)
class Machine:
    state: PartialState
    precision: str
    compile: bool = False
    grad_checkpointing: bool = False
    workers: int | None = None

    def from_main(self, read: Callable[..., Any], *args: Any) -> Any:
        """Only the main process touches the folders, so the machines need not share a disk."""
        return broadcast_object_list([read(*args) if self.state.is_main_process else None])[0]

    def feature_taker(
        self, model: Classifier, photos: Fingerprints, label: str
    ) -> Callable[[], Fingerprints]:
        """A function that gives `photos` the model's current features. Each process takes its share."""
        size = math.ceil(len(photos) / self.state.num_processes)
        share, shown = (
            photos.paths[self.state.process_index * size :][:size].tolist(),
            label * self.state.is_main_process,
        )
        reader = FeatureReader(
            model, share, self.precision, None, self.compile, workers=self.workers, label=shown
        )

        def take() -> Fingerprints:
            features = torch.empty(len(share), model.num_features)
            with torch.compiler.set_stance("force_eager"):  # compiling would cost more than the pass does
                for rows, batch in reader:
                    features[rows] = batch.float().cpu()
            features = torch.cat(gather_object([features])) if self.state.num_processes > 1 else features
            return replace(photos, features=features.numpy())

        return take

    @torch.no_grad()
    def learn_statistics(self, model: Classifier, photos: Fingerprints) -> None:
        """Let the BatchNorms that have seen no batch average a few, and leave the model in eval mode."""
        model.eval()
        fresh = {
            n: n.momentum for n in batch_norms(model) if hasattr(n, "momentum") and not has_statistics(n)
        }
        for norm in fresh:
            norm.training, norm.momentum = True, None
        order = torch.randperm(len(photos), generator=torch.Generator().manual_seed(0)).numpy()
        sample = Photos(
            model, photos.paths[order[: _PHOTOS_FOR_STATISTICS * _BATCHES_FOR_STATISTICS]].tolist()
        )
        size = min(_PHOTOS_FOR_STATISTICS, len(sample))
        for images, _ in (
            make_loader(sample, size, self.state.device, 0, drop_last=True) if fresh and size > 1 else ()
        ):
            model(Normalise(model)(images))
        for norm, momentum in fresh.items():
            norm.training, norm.momentum = False, momentum
