"""`measure`: time one form of one row, and record what the report needs."""

import fcntl
import itertools
import tempfile
import time
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.cases import DEVICE, ON_GPU, describe_machine

_SECONDS_A_FORM = 0.03 if ON_GPU else 0.3


def pytest_benchmark_update_machine_info(machine_info):
    machine_info.update(device=DEVICE.type, description=describe_machine("kornia"))


@pytest.fixture(autouse=True)
def machine():
    """A lock that processes share while they compile, and that one holds alone while it is timed."""
    with (Path(tempfile.gettempdir()) / "fgvc-benchmarks.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        yield lock
        fcntl.flock(lock, fcntl.LOCK_UN)  # a loader's workers inherit the file


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Or torch would stop compiling a function after eight shapes, and weaken the baseline."""
    torch.compiler.reset()
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True


@pytest.fixture
def measure(benchmark, machine):
    def measure(table, row, form, function, inputs, *, layer=True, warm_up=1, rounds=10 if ON_GPU else 5):
        """Time `function` on each of `inputs` in turn. A layer also gets its time in a CUDA graph."""
        benchmark.group = f"{table}: {row}"
        rotation = itertools.cycle(inputs)
        calls = 1

        def sample():
            for _ in range(calls):
                function(next(rotation))
            if ON_GPU:
                torch.cuda.synchronize()

        first_call = _seconds(sample)
        for _ in range(warm_up - 1):
            sample()
        if benchmark.disabled:  # a pass that only fills the compilers' caches
            return
        fcntl.flock(machine, fcntl.LOCK_EX)
        # A GPU runs behind the host, so a sample of a quick form is many calls and one wait.
        if ON_GPU and layer:
            calls = max(len(inputs), 20) if _seconds(sample) < 2e-3 else 2
        info = {"table": table, "row": row, "form": form, "calls": calls, "first_call": first_call}
        if layer:
            info["peak_bytes"] = _peak_bytes(lambda: function(inputs[0]))
            rounds = min(max(3, int(_SECONDS_A_FORM / _seconds(sample))), 50)
        benchmark.pedantic(sample, rounds=rounds)
        if ON_GPU and layer and form != "kornia":  # kornia draws on the host, which a graph cannot
            info["device_seconds"] = _device_seconds(lambda: function(next(rotation)), calls)
        benchmark.extra_info.update(info)

    return measure


def _seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def _peak_bytes(function):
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


def _device_seconds(function, calls):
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
    return sorted(times)[3]
