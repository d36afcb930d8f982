"""`measure`: time one form of one row, and record what the report needs."""

import itertools
import time
from importlib.metadata import version

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.cases import DEVICE, ON_GPU

_SECONDS_A_FORM = 0.3


def pytest_benchmark_update_machine_info(machine_info):
    libraries = ["torch", "timm", "kornia", *(["triton"] if ON_GPU else [])]
    cpu = f"{machine_info['cpu']['brand_raw']}, {torch.get_num_threads()} threads"
    machine_info["device"] = DEVICE.type
    machine_info["hardware"] = torch.cuda.get_device_name() if ON_GPU else cpu
    machine_info["libraries"] = ", ".join(f"{name} {version(name)}" for name in libraries)


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Or torch would stop compiling a function after eight shapes, and weaken the baseline."""
    torch.compiler.reset()
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True


@pytest.fixture
def measure(benchmark):
    def measure(table, row, form, function, inputs, *, layer=True, warm_up=1):
        """Time `function` on each of `inputs` in turn. A layer also gets its time in a CUDA graph."""
        benchmark.group = f"{table}: {row}"
        rotation = itertools.cycle(inputs)
        # A GPU runs behind the host, so one sample is many calls and one wait.
        calls = max(len(inputs), 20) if ON_GPU and layer else 1

        def sample():
            for _ in range(calls):
                function(next(rotation))
            if ON_GPU:
                torch.cuda.synchronize()

        first_call = _seconds(sample) if warm_up else None
        for _ in range(warm_up - 1):
            sample()
        info = {"table": table, "row": row, "form": form, "calls": calls, "first_call": first_call}
        if layer or ON_GPU:
            start = time.perf_counter()
            info["peak_bytes"] = _peak_bytes(lambda: function(inputs[0]))
            rounds = min(max(3, int(_SECONDS_A_FORM / calls / (time.perf_counter() - start))), 50)
        benchmark.pedantic(sample, rounds=rounds if layer else 10 if ON_GPU else 2)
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
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(calls):
            function()
    times = []
    for _ in range(7):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000 / calls)
    return sorted(times)[3]
