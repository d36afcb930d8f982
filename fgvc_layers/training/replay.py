"""Replaying a step as a CUDA graph, which removes the overhead of launching its kernels."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer

# Compilation, cuDNN's search and the optimiser's state all happen in these calls, and not in a capture.
_EAGER_CALLS = 3
Function = Callable[..., Tensor]


@contextmanager
def _timed_convolutions() -> Iterator[None]:
    """Have cuDNN time its algorithms and keep the fastest, unless results must repeat exactly."""
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark
    cudnn.benchmark = before or not (cudnn.deterministic or torch.are_deterministic_algorithms_enabled())
    try:
        yield
    finally:
        cudnn.benchmark = before


class Replay:
    """Runs a function of CUDA tensors eagerly a few times, then records it and replays the recording."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        # Only one recording runs at a time and its output is copied, so they can share memory.
        self._pool = torch.cuda.graph_pool_handle()
        self._calls: Counter[Hashable] = Counter()
        self.recordings: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}

    def __call__(self, function: Function, inputs: Sequence[Tensor], variant: Hashable) -> Tensor:
        """Return `function(*inputs)`. Calls with equal `variant` and shapes must do the same work."""
        is_on, dtype = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
        key = (variant, is_on, dtype, *((x.shape, x.dtype) for x in inputs))
        self._calls[key] += 1
        # With autocast's cache on, a recording would read casts of the weights that were made before it.
        uncached = torch.autocast("cuda", dtype, enabled=is_on, cache_enabled=False)
        with torch.cuda.device(self._device), _timed_convolutions(), uncached:
            if self._calls[key] <= _EAGER_CALLS:
                return self._run_on_side_stream(function, inputs)
            if key not in self.recordings:
                graph, slots = torch.cuda.CUDAGraph(), [x.clone() for x in inputs]
                # thread_local: a data loader's thread may pin memory meanwhile.
                with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                    output = function(*slots)
                self.recordings[key] = graph, slots, output
            graph, slots, output = self.recordings[key]
            for slot, x in zip(slots, inputs, strict=True):
                slot.copy_(x)
            graph.replay()
            return output.clone()

    def _run_on_side_stream(self, function: Function, inputs: Sequence[Tensor]) -> Tensor:
        # Autograd ties a parameter to the stream that first used it, and the default one cannot be captured.
        caller = torch.cuda.current_stream()
        self._stream.wait_stream(caller)
        with torch.cuda.stream(self._stream):
            output = function(*inputs)
        caller.wait_stream(self._stream)
        return output.clone()


class DeviceRates:
    """Inside `in_use`, an optimiser's learning rates are device tensors, which a replay reads afresh."""

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        inner = getattr(optimizer, "optimizer", optimizer)  # accelerate wraps it
        if not isinstance(inner, (SGD, Adam)) or not all(g.get("fused") for g in optimizer.param_groups):
            found = f"{type(inner).__name__}(fused={inner.defaults.get('fused')}), which would fix its rate"
            raise ValueError(f"compile=True on CUDA needs SGD, Adam or AdamW with fused=True, got {found}")
        self._optimizer = optimizer
        self._rates = [torch.zeros((), device=device, dtype=torch.float32) for _ in optimizer.param_groups]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with ExitStack() as undo:
            for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
                undo.enter_context(patch.dict(group, lr=rate.fill_(group["lr"]), capturable=True))
            yield
