"""Timing the forms of one row in turns, so that a machine's drift falls on all of them alike."""

import itertools
import time
from statistics import median, quantiles

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.cases import ON_GPU

_SECONDS_A_TURN = 0.006 if ON_GPU else 0.04


class Timer:
    """Calls `function` on each of `inputs` in rotation. Making one warms the function up."""

    def __init__(self, function, inputs, warm_up):
        self.rotation, self.function, self.calls, self.samples = itertools.cycle(inputs), function, 1, []
        self.first_call = self._sample()
        for _ in range(warm_up - 1):
            self._sample()
        # A GPU runs behind the host, so a sample of a quick form is many calls and one wait.
        if ON_GPU and warm_up > 1 and self._sample() < 2e-3:
            self.calls = max(len(inputs), 20)

    def call(self):
        return self.function(next(self.rotation))

    def _sample(self):
        start = time.perf_counter()
        for _ in range(self.calls):
            self.call()
        if ON_GPU:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / self.calls

    def take_turn(self):
        end = time.perf_counter() + _SECONDS_A_TURN
        self.samples.append(self._sample())
        while time.perf_counter() < end:
            self.samples.append(self._sample())

    def summary(self):
        low, middle, high = quantiles(self.samples, n=4, method="inclusive")
        return {"seconds": middle, "spread": (high - low) / middle}


def peak_bytes(function):
    """The most memory that a call holds at once beyond its input, output included."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        torch.cuda.synchronize()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        function()
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(changes), default=0)


def device_seconds(function, calls):
    """A call's time in a CUDA graph, where the host costs nothing."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        function()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # `torch.cuda.graph` would also collect garbage, slowly
        graph.capture_begin()
        for _ in range(calls):
            function()
        graph.capture_end()
    times = []
    for _ in range(7):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000 / calls)
    return median(times)
