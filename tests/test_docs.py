"""The docs' examples run, their links resolve, and the layout that they describe holds."""

import ast
import re
import shlex
import shutil
from pathlib import Path

import pytest
import timm
import torch
from PIL import ExifTags, Image
from typer.main import get_command

from fgvc_layers import Classifier, load
from fgvc_layers.cli import app
from fgvc_layers.models import METHODS
from fgvc_layers.workflow import export, predict, train
from tests import tiny

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "fgvc_layers"
PAGES = {path.name: path for path in [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]}
LEVELS = ["kernels", "layers", "functional", "models", "training", "workflow", "cli"]
MODEL_CLASSES = {cls.__name__ for cls in Classifier.__subclasses__() if cls.__module__.startswith("fgvc_")}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(encoding="utf-8"), re.M | re.S)


def run_examples(page):
    namespace = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(compile(block, page, "exec"), namespace)
    return namespace


@pytest.fixture
def workspace(photos, tmp_path, monkeypatch):
    """A working folder with `photos` in it, where pretrained weights are never downloaded."""
    monkeypatch.setattr(timm.models._builder, "load_pretrained", lambda *args, **kwargs: None)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(photos, "photos")


@pytest.mark.usefixtures("workspace")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") and page not in ("using.md", "extending.md")]
)
def test_python_examples_run(page):
    run_examples(page)


@pytest.mark.usefixtures("workspace")
def test_extending_examples_run_and_lightning_makes_every_update():
    names = run_examples("extending.md")
    batches = torch.utils.data.TensorDataset(torch.randn(8, 3, 64, 64), torch.randint(3, (8,)))
    trainer = names["lightning"].Trainer(max_epochs=1, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(names["Progressive"](tiny.build("pmg")), torch.utils.data.DataLoader(batches, batch_size=4))
    assert trainer.global_step == 2 * 4


@pytest.mark.usefixtures("workspace")
def test_using_examples_run_and_the_onnx_snippet_agrees_with_predict():
    train("photos", "run", method="focus", epochs=0, **tiny.settings("focus"))
    model = load("run")
    assert model.pretrained_cfg["architecture"] == "fgvc_focus"
    names = run_examples("using.md")

    for parameter in model.get_classifier().parameters():
        parameter.data *= 0.02  # probabilities of 1 would agree whatever the preprocessing
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    sideways = tiny.scene(0).transpose(Image.Transpose.ROTATE_90)
    sideways.save("rotated.jpg", exif=exif)
    sideways.save("sideways.jpg")
    paths = ["photos/red/0.png", "rotated.jpg", "sideways.jpg"]
    for crop_mode, crop_pct in [("squash", 1.0), ("center", 0.875)]:
        model.pretrained_cfg.update(crop_mode=crop_mode, crop_pct=crop_pct)
        export(model, "model.onnx", overwrite=True)
        session = names["onnxruntime"].InferenceSession("model.onnx")
        expected = predict(model, paths, precision="no")
        assert abs(expected[1].probability - expected[2].probability) > 1e-3  # so the rotation matters
        for path, result in zip(paths, expected, strict=True):
            answer = (result.label, pytest.approx(result.probability, abs=1e-4))
            assert names["classify"](session, path) == answer


def test_command_lines_parse():
    text = "\n".join(block for page in PAGES for block in blocks(page, "sh"))
    lines = re.findall(r"(?:fgvc-layers|-m fgvc_layers) (.+)", text)
    assert len(lines) >= 8
    for line in lines:
        name, *args = shlex.split(line, comments=True)
        get_command(app).commands[name].make_context(name, args)


def prose(path):
    return re.sub(r"^```.*?^```", "", path.read_text(encoding="utf-8"), flags=re.M | re.S)


def anchors(path):
    """The headings' anchors, as GitHub spells them."""
    headings = re.findall(r"^#+ (.+)", prose(path), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"]\((?!https?:)([^)]+)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    assert broken_links(PAGES[page]) == []


def test_the_link_check_finds_missing_files_and_headings(tmp_path):
    page = tmp_path / "a.md"
    page.write_text(
        "# PMG's `steps`\n```\n# code\n```\n[](#pmgs-steps) [](a.md) [](#code) [](a.md#gone) [](b.md)"
    )
    assert broken_links(page) == ["#code", "a.md#gone", "b.md"]


def sources(*levels):
    return [
        path for level in levels for path in [*PACKAGE.glob(f"{level}/**/*.py"), *PACKAGE.glob(f"{level}.py")]
    ]


@pytest.mark.parametrize("level", LEVELS)
def test_imports_point_one_way(level):
    modules = set()
    for path in sources(level):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                modules |= {prefix + alias.name for alias in node.names}
    imported = {module.split(".")[1] for module in modules if module.startswith("fgvc_layers.")}
    assert imported
    assert imported <= set(LEVELS[: LEVELS.index(level) + 1])


def asks_for_a_models_kind(node):
    """Whether a node names a model's class, or compares a method's name or what a class overrides."""
    if isinstance(node, (ast.Name, ast.Attribute, ast.alias)):  # which covers `isinstance`
        return bool({getattr(node, field, None) for field in ("id", "attr", "name")} & MODEL_CLASSES)
    if not isinstance(node, (ast.Compare, ast.MatchValue)):
        return False
    names_a_method = any(isinstance(part, ast.Constant) and part.value in METHODS for part in ast.walk(node))
    return names_a_method or bool(
        re.search(r"\btype\(.*\)\.|\.__class__\b|\bClassifier\b", ast.unparse(node))
    )


def questions_about_models(source):
    return [f"{n.lineno}: {ast.unparse(n)}" for n in ast.walk(ast.parse(source)) if asks_for_a_models_kind(n)]


def test_nothing_above_the_models_asks_which_one_it_holds():
    found = {
        path: questions_about_models(path.read_bytes()) for path in sources("training", "workflow", "cli")
    }
    assert found
    assert {path: questions for path, questions in found.items() if questions} == {}


@pytest.mark.parametrize(
    "source",
    [
        "type(model).losses is not Classifier.losses",
        "type(self.model).forward is other",
        "type(model) is Classifier",
        "model.__class__.__name__ == name",
        "isinstance(model, PMG)",
        "isinstance(model, (models.Focus, nn.Linear))",
        "from fgvc_layers.models import TransIFC as Other",
        "method in ('pmg', 'other')",
    ],
)
def test_each_way_of_asking_is_caught(source):
    assert questions_about_models(source)
