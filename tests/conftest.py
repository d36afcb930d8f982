import os

import pytest
import torch
from hypothesis import HealthCheck, settings

HAS_CUDA = torch.cuda.is_available()
if not HAS_CUDA:
    os.environ["TRITON_INTERPRET"] = "1"

# timm imports Triton, which reads that variable.
from fgvc_layers.layers import dispatch, stage_head  # noqa: E402
from fgvc_layers.models import METHODS  # noqa: E402
from fgvc_layers.workflow import train  # noqa: E402
from tests import tiny  # noqa: E402

DEVICE = "cuda" if HAS_CUDA else "cpu"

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


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not HAS_CUDA:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def methods_of_a_test_are_forgotten():
    before = dict(METHODS)
    yield
    METHODS.clear()
    METHODS.update(before)


@pytest.fixture
def launches(monkeypatch):
    """Turns the kernels on, without a GPU in Triton's interpreter. Lists the operators that launch one."""
    pytest.importorskip("triton")
    from fgvc_layers.kernels import jigsaw, norm_max, score_topk

    monkeypatch.setattr(stage_head, "FUSED_ELEMENTS", 0)
    monkeypatch.delenv("FGVC_LAYERS_NO_KERNELS", raising=False)
    if not HAS_CUDA:
        monkeypatch.setattr(dispatch, "triton_runs_on", lambda device: True)
    called = []

    def spy(name, kernel):
        launch = kernel.run

        def run(*args, **options):
            called.append(name)
            return launch(*args, **options)

        monkeypatch.setattr(kernel, "run", run)

    spy("score_topk", score_topk._top_kernel)
    spy("move_tiles", jigsaw._move_kernel)
    spy("norm_relu_max", norm_max._pool_kernel)
    spy("norm_relu_max_backward", norm_max._gradient_kernel)
    return called


@pytest.fixture(params=["pytorch", "triton", pytest.param("pytorch-cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    """Runs a test on each path, and fails it unless that path is the one that ran. L2 has no kernel."""
    if request.param == "pytorch":
        assert not dispatch.use_triton(torch.ones(1))
        yield "cpu"
        return
    called = request.getfixturevalue("launches")
    monkeypatch.setenv("FGVC_LAYERS_NO_KERNELS", "0" if request.param == "triton" else "1")
    yield DEVICE
    is_l2 = request.node.callspec.params.get("similarity") == "l2"
    assert bool(called) == (request.param == "triton" and not is_l2)


@pytest.fixture
def device_without_kernel(launches):
    """Turns the kernels on, and fails the test if one runs."""
    yield DEVICE
    assert launches == []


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
