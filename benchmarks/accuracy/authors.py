"""The PMG authors' form in the trainer's loop, so that it gets the same photos, crops and cosine."""

import torch

from benchmarks.baselines import AuthorsPMG, authors_step, jigsaw_by_einops, jigsaw_by_swaps
from benchmarks.cases import DEVICE, HALF, ON_GPU
from fgvc_layers import from_official_pmg
from fgvc_layers.training.replay import DeviceRates, Replay
from fgvc_layers.workflow.loop import Loop


class AuthorsLoop(Loop):
    """Takes its backbone's weights from our model, a PMG on ResNet-50, and trains in its place."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.wrapped = AuthorsPMG(self.model.num_classes).to(DEVICE, memory_format=torch.channels_last)
        weights = self.wrapped.features.state_dict() | self.model.backbone.net.state_dict()
        self.wrapped.features.load_state_dict(weights)
        for module in self.wrapped.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 0.1  # their 0.01 would handicap them in a short run
        self.optimizer = self.wrapped.make_optimizer(fused=True)
        self._train_step = _Step(self.wrapped, self.optimizer)

    def trained_model(self):
        model = from_official_pmg(self.wrapped.state_dict()).to(DEVICE)
        model.pretrained_cfg = self.model.pretrained_cfg
        return model


class _Step:
    """In our precision. On a GPU it is also compiled whole, and replayed as a CUDA graph."""

    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer
        for parameter in model.parameters():  # fused SGD needs all of its buffers or none
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        if ON_GPU:
            self.model, self.replay = torch.compile(model), Replay(DEVICE)
            self.rates = DeviceRates(optimizer, DEVICE)

    def __call__(self, *batch):
        if not ON_GPU:
            return authors_step(self.model, self.optimizer, *batch, jigsaw_by_swaps, HALF)
        with self.rates:
            return self.replay(self._tuned, batch, variant=None)

    def _tuned(self, *batch):
        return authors_step(self.model, self.optimizer, *batch, jigsaw_by_einops, HALF)
