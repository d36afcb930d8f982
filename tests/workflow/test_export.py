import json

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image, ImageOps

from fgvc_layers import FFA, HSFA, CovariancePool, GeMPool, JigsawShuffle, PMGStageHead
from fgvc_layers.functional import jigsaw
from fgvc_layers.workflow import export, predict
from tests import tiny
from tests.references import SIMILARITIES

IMAGES, MAP = [(3, 64, 64)], [(6, 7, 7)]
CASES = {
    "pmg": (lambda: tiny.build("pmg", combine="probs"), IMAGES),
    "transifc": (lambda: tiny.build("transifc", "swin", k=2), IMAGES),
    "transifc_plus": (lambda: tiny.build("transifc_plus"), IMAGES),
    "focus": (lambda: tiny.build("focus", "vit", img_size=112), [(3, 112, 112)]),
    "focus-resnet": (lambda: tiny.build("focus", stages=[2]), IMAGES),
    "gem": (GeMPool, MAP),
    "covariance": (lambda: CovariancePool(6, 4), MAP),
    "bilinear": (lambda: CovariancePool(6, 4, "bilinear"), MAP),
    "plain": (lambda: tiny.build("plain"), IMAGES),
    **{f"ffa-{name}": (lambda name=name: FFA(5, name), [(600, 16)]) for name in SIMILARITIES},
    "hsfa": (lambda: HSFA(["max", "avg", FFA(2)], output_size=3), MAP * 3),
    "jigsaw": (lambda: JigsawShuffle(2), MAP),
    "head": (lambda: PMGStageHead(6, 4, 8, 10), MAP),
}


def reopen(path):
    if path.suffix == ".pt2":
        program = torch.export.load(path)
        assert not any("fgvc_layers" in str(node.target) for node in program.graph.nodes)
        return program.module()
    session = onnxruntime.InferenceSession(path)

    def run(x):
        feed = zip(session.get_inputs(), x if isinstance(x, list) else [x], strict=True)
        return torch.from_numpy(session.run(None, {slot.name: tensor.numpy() for slot, tensor in feed})[0])

    return run


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
@pytest.mark.parametrize("case", CASES)
def test_matches_at_other_batch_sizes(case, suffix, tmp_path):
    make, shapes = CASES[case]

    def inputs(batch):
        tensors = [torch.randn(batch, *shape) for shape in shapes]
        return tensors if len(tensors) > 1 else tensors[0]

    module = make()
    module(inputs(4))  # moves the running statistics off their start
    export(module, tmp_path / f"model{suffix}", None if shapes is IMAGES else inputs(1))
    assert module.training
    exported = reopen(tmp_path / f"model{suffix}")
    for x in (inputs(1), inputs(5)):
        torch.testing.assert_close(exported(x), module.eval()(x), rtol=0, atol=1e-3)


def test_a_runs_file_carries_its_names_and_no_local_path(run, tmp_path):
    export(run, tmp_path / "model.onnx")
    metadata = onnxruntime.InferenceSession(tmp_path / "model.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(metadata["label_names"]) == ["blue", "green", "red"]
    assert json.loads(metadata["preprocessing"])["input_size"] == [3, 64, 64]
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def test_the_jigsaw_function_exports(tmp_path):
    class Reversed(torch.nn.Module):
        def forward(self, x):
            return jigsaw(x, 2, torch.tensor([3, 2, 1, 0]).expand(x.shape[0], 4))

    images = torch.randn(3, 2, 7, 6)
    export(Reversed(), tmp_path / "jigsaw.onnx", images)
    assert torch.equal(reopen(tmp_path / "jigsaw.onnx")(images), Reversed()(images))


@pytest.mark.parametrize("channels", [1, 3])
def test_the_metadata_alone_gives_predicts_answer(channels, tmp_path):
    model, exif = tiny.build("plain", in_chans=channels), Image.Exif()
    model(torch.randn(8, channels, 64, 64))  # moves the running statistics off their start
    model.pretrained_cfg.update(crop_pct=1.0, crop_mode="squash")
    exif[0x0112] = 6
    tiny.scene(0).save(tmp_path / "sideways.png", exif=exif)
    export(model, tmp_path / "model.pt2")
    files = {"preprocessing": "", "label_names": ""}
    exported = torch.export.load(tmp_path / "model.pt2", extra_files=files).module()

    config, photo = json.loads(files["preprocessing"]), Image.open(tmp_path / "sideways.png")
    photo = ImageOps.exif_transpose(photo) if config["apply_exif_orientation"] else photo
    resampling = Image.Resampling[config["interpolation"].upper()]
    pixels = np.atleast_3d(photo.convert(config["mode"]).resize(config["input_size"][1:], resampling))
    pixels = (pixels / config["divide_by"] - config["mean"]) / config["std"]
    logits = exported(torch.tensor(np.einsum(f"NHWC->{config['layout']}", pixels[None])).float())[0]
    found = dict(zip(json.loads(files["label_names"]), logits.softmax(0).tolist(), strict=True))
    assert found == pytest.approx(
        dict(predict(model, tmp_path / "sideways.png", precision="no")[0].top), abs=1e-6
    )
