"""The docs' examples run, and the layout that they describe holds."""

import ast
import re
import shlex
import shutil
from pathlib import Path

import pytest
import timm
from typer.main import get_command

from fgvc_layers.cli import app
from fgvc_layers.models import METHODS

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
LEVELS = ["kernels", "functional", "layers", "models", "training", "workflow", "cli"]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_python_examples_run(page, photos, run, tmp_path, monkeypatch):
    monkeypatch.setattr(timm.models._builder, "load_pretrained", lambda *args, **kwargs: None)  # no download
    monkeypatch.chdir(tmp_path)
    shutil.copytree(photos, "photos")
    if page == "using.md":
        shutil.copytree(run, "run")
    namespace = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(compile(block, page, "exec"), namespace)


def test_command_lines_parse():
    text = "\n".join(block for page in PAGES for block in blocks(page, "sh"))
    lines = re.findall(r"(?:fgvc-layers|-m fgvc_layers) (.+)", text)
    assert len(lines) > 10
    for line in lines:
        name, *args = shlex.split(line, comments=True)
        get_command(app).commands[name].make_context(name, args)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    targets = re.findall(r"]\((?!https?:)([^)#]+)", PAGES[page].read_text(encoding="utf-8"))
    assert [target for target in targets if not (PAGES[page].parent / target).exists()] == []


@pytest.mark.parametrize("level", LEVELS)
def test_imports_point_one_way(level):
    paths = [*(ROOT / "fgvc_layers" / level).rglob("*.py"), *(ROOT / "fgvc_layers").glob(f"{level}.py")]
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in paths]
    modules = [node.module for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    imported = {module.split(".")[1] for module in modules if module.startswith("fgvc_layers.")}
    assert imported
    assert imported <= set(LEVELS[: LEVELS.index(level) + 1])


def test_nothing_above_the_models_asks_which_one_it_holds():
    package = ROOT / "fgvc_layers"
    names = {
        method.factory("test_resnet", 2, pretrained_backbone=False, img_size=32).__class__.__name__
        for method in METHODS.values()
    }
    for path in [
        package / "cli.py",
        *(package / "training").rglob("*.py"),
        *(package / "workflow").rglob("*.py"),
    ]:
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        compared = {
            c.value
            for n in nodes
            if isinstance(n, ast.Compare)
            for c in ast.walk(n)
            if isinstance(c, ast.Constant)
        }
        assert not names & {node.id for node in nodes if isinstance(node, ast.Name)}, path
        assert not compared & METHODS.keys(), path
