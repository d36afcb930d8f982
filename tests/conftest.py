import importlib
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

HAS_CUDA = torch.cuda.is_available()
if not HAS_CUDA:
    os.environ["TRITON_INTERPRET"] = "1"

# timm imports Triton, which reads that variable.
from fgvc_layers.functional import dispatch  # noqa: E402
from fgvc_layers.models import METHODS  # noqa: E402
from fgvc_layers.workflow import train  # noqa: E402
from tests import tiny  # noqa: E402

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
# TF32 convolutions would swamp the tolerances on a GPU.
torch.backends.cudnn.allow_tf32 = False

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

LAUNCHERS = {
    "similarity": ["cosine_scores", "distance_scores"],
    "pairs": ["l2_scores"],
    "selection": ["top_tokens", "spread_tokens"],
    "few_tokens": ["score_and_keep"],
    "tiles": ["move_tiles", "ranks"],
    "norm_pool": ["pool_then_normalise", "spread_gradient"],
}


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not HAS_CUDA:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def receipts_stay_out_of_the_home_folder(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path_factory.getbasetemp() / "torch"))


@pytest.fixture(autouse=True)
def methods_of_a_test_are_forgotten():
    before = dict(METHODS)
    yield
    METHODS.clear()
    METHODS.update(before)


@pytest.fixture
def launches(monkeypatch):
    """The names of the kernel launchers called, on inputs of any size. Without a GPU, in the interpreter."""
    pytest.importorskip("triton")
    monkeypatch.setattr(dispatch, "LAUNCH_BOUND_ELEMENTS", 0)
    if not HAS_CUDA:
        monkeypatch.setattr(dispatch, "runs_triton", lambda device: True)
    called = []

    def spy(launcher):
        return lambda *args: called.append(launcher.__name__) or launcher(*args)

    for module_name, names in LAUNCHERS.items():
        module = importlib.import_module(f"fgvc_layers.kernels.{module_name}")
        for name in names:
            monkeypatch.setattr(module, name, spy(getattr(module, name)))
    return called


@pytest.fixture(params=["pytorch", "triton", pytest.param("pytorch-cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    """Runs a test on each path, and fails it unless that path is the one that ran."""
    if request.param == "pytorch":
        assert not dispatch.uses_kernel(torch.ones(1))
        yield "cpu"
        return
    called = request.getfixturevalue("launches")
    monkeypatch.setenv(dispatch.NO_KERNELS_VARIABLE, "0" if request.param == "triton" else "1")
    yield "cuda" if HAS_CUDA else "cpu"
    assert bool(called) == (request.param == "triton")


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Three classes of ten photos, with no split. Read only."""
    return tiny.write_photos(tmp_path_factory.mktemp("photos"), 10)


@pytest.fixture(scope="session")
def run(photos, tmp_path_factory):
    """A TransIFC run that has learned `photos`. Read only."""
    folder = tmp_path_factory.mktemp("run")
    train(photos, folder, method="transifc", epochs=2, batch_size=6, k=2, **tiny.settings("transifc"))
    return folder
