"""`measure`: time the forms of one row side by side, and put the row on the page at once."""

import random
import re

import pytest
import torch

from benchmarks import report
from benchmarks.cases import DEVICE, ON_GPU
from benchmarks.timing import Timer, device_seconds, peak_bytes

# The rows of `--quick`, most important first, as patterns for the tests' names.
HEADLINES = [
    r"ffa\[distance.*16 x 1024 x 14.*bf16 NCHW",
    r"ffa\[cosine.*16 x 1024 x 14.*bf16 NCHW",
    r"jigsaw\[(64 x 3 x 448.*NCHW|16 x 3 x 448.*NCHW-False)",
    r"head_tail\[True-16 x 1024 x (56|14)\D.*NHWC",
    r"ffa\[(distance|l2)-False-(16 x 512 x 28|1 x 256 x 56|64 x 256 x 56)",
    r"hsfa\[False-16 x 128 x 112.*bf16",
    r"pool\[.*False-16 x 384",
    r"focus_crop\[16.*NHWC",
    r"pmg_training\[torch.bfloat16",
    r"transifc_training\[torch.bfloat16",
]
_COMPILED_FORMS = ("ours, compile=True", "compiled")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only the headline rows, on a page of their own")
    parser.addoption("--compile-only", action="store_true", help="fill the compilers' caches; time nothing")


def pytest_generate_tests(metafunc):
    # A test for each compiled form, so that several processes can share a row's compiling.
    if metafunc.config.getoption("compile_only") and "only_form" in metafunc.fixturenames:
        metafunc.parametrize("only_form", _COMPILED_FORMS, ids=["part 1", "part 2"])


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        name_of = {item: re.sub(r"-?part \d-?", "", item.name) for item in items}
        items[:] = [item for pattern in HEADLINES for item in items if re.search(pattern, name_of[item])]


@pytest.fixture
def only_form():
    return None


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Or torch would stop compiling a function after eight shapes, and weaken the baseline."""
    torch.compiler.reset()
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True


@pytest.fixture
def record(request):
    """Add a row of finished measurements to the page."""
    page = f"speed-{DEVICE.type}{'-quick' * request.config.getoption('quick')}"
    return lambda table, row, found: report.add_row(page, table, row, found)


@pytest.fixture
def measure(record, only_form):
    def measure(table, row, forms, build, inputs, *, layer=True, warm_up=2, turns=7):
        """Time `build(form)` for each form. A layer also gets its memory, and its time in a CUDA graph."""
        if only_form:
            if only_form in forms:
                build(only_form)(inputs[0])
            return
        timers = {form: Timer(build(form), inputs, warm_up) for form in forms}
        order = random.Random(0)  # a form inherits the heap that the one before it left
        for _ in range(turns):
            for form in order.sample(forms, len(forms)):
                timers[form].take_turn()
        found = {form: timer.summary() for form, timer in timers.items()}
        for form, timer in timers.items() if layer else ():
            if form in ("ours", "paper"):
                found[form]["peak_bytes"] = peak_bytes(timer.call)
            if ON_GPU and form != "kornia":  # kornia draws on the host, which a graph cannot
                found[form]["device_seconds"] = device_seconds(timer.call, timer.calls)
        record(table, row, found)

    return measure
