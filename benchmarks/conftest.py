"""What pytest-benchmark needs to time tensors: a warm-up, rotating inputs, and clocks for a GPU."""

import itertools
import time

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.cases import ON_GPU, describe_machine

# For each row, unless given on the command line. A GPU's round is many launches and one synchronisation.
_DEFAULTS = {"max_time": 0.2, "min_rounds": 3} | ({"min_time": 0.005} if ON_GPU else {})
_MIN_GRAPH_CALLS, _GRAPH_ROUNDS = 20, 10


def wall_clock():
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


class GraphClock:
    """A clock that each replay of a CUDA graph advances by the GPU's time for one recorded call."""

    seconds = 0.0

    def read(self):
        return self.seconds

    def replay(self, graph, calls):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        self.seconds += start.elapsed_time(end) / 1000 / calls


_graph_clock = GraphClock()


def record_graph(function, calls):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # `torch.cuda.graph` would also collect garbage, slowly
        function()
        torch.cuda.synchronize()
        graph.capture_begin()
        try:
            for _ in range(calls):
                function()
        finally:
            graph.capture_end()
    return graph


def peak_bytes(function):
    """The most memory that a call holds at once beyond its input, output included."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        function()
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(changes), default=0)


def pytest_generate_tests(metafunc):
    if ON_GPU and "clock" in metafunc.fixturenames:
        metafunc.parametrize("clock", ["wall", "device"])


def pytest_itemcollected(item):
    is_device = hasattr(item, "callspec") and item.callspec.params.get("clock") == "device"
    options = {"timer": _graph_clock.read if is_device else wall_clock}
    given = " ".join(map(str, item.config.invocation_params.args))
    for name, value in _DEFAULTS.items():
        if f"--benchmark-{name.replace('_', '-')}" not in given:
            options[name] = value
    item.add_marker(pytest.mark.benchmark(**options))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    benchmark = item.funcargs["benchmark"] if "benchmark" in item.fixturenames else None
    try:
        result = yield
    except KeyboardInterrupt:
        if benchmark:
            benchmark.has_error = True  # a row with no rounds would stop the JSON from being written
        raise
    if benchmark and benchmark.stats:
        item.user_properties.append(("median", benchmark.stats["median"]))
    return result


def pytest_report_teststatus(report):
    """With -v, show each row's median as it ends."""
    if report.when == "call" and report.passed and (median := dict(report.user_properties).get("median")):
        return "passed", ".", f"PASSED {1000 * median:,.4f} ms"


def pytest_benchmark_update_machine_info(machine_info):
    machine_info["device"] = describe_machine()


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Or torch would stop compiling a function after eight shapes, and weaken the baseline."""
    torch.compiler.reset()
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True


@pytest.fixture
def clock():
    """On a GPU, a layer's rows also run with "device": in a CUDA graph, where the host costs nothing."""
    return "wall"


@pytest.fixture
def measure(benchmark, clock):
    """Time `function` on each of `inputs` in rotation, as a row of the table named `group`."""

    def measure(group, function, inputs):
        rotation = itertools.cycle(inputs)

        def call():
            function(next(rotation))

        benchmark.group = f"{group}, {clock} time" if ON_GPU else group
        call()  # compiles
        if clock == "device":
            calls = max(len(inputs), _MIN_GRAPH_CALLS)
            graph = record_graph(call, calls)
            benchmark.pedantic(_graph_clock.replay, (graph, calls), rounds=_GRAPH_ROUNDS, warmup_rounds=1)
        else:
            benchmark.extra_info["peak_bytes"] = peak_bytes(call)
            benchmark(call)

    return measure
