"""A layer can be read and copied: its calls are shallow, and it uses only torch's public names."""

import ast
import re
import traceback
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode

import fgvc_layers
from fgvc_layers import FFA, JigsawShuffle
from tests.references import SIMILARITIES

PACKAGE = Path(fgvc_layers.__file__).parent


@pytest.mark.parametrize("layer", [*(FFA(2, name) for name in SIMILARITIES), JigsawShuffle(2)], ids=repr)
def test_all_arithmetic_is_within_five_frames(layer):
    depths = []

    class Depths(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                files = [Path(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(None)]
                depths.append(sum(file.is_relative_to(PACKAGE) for file in files))
            return result

    x = torch.randn(2, 3, 4, 4)
    with Depths():
        layer(x)
        layer(x[0])
    assert 1 < max(depths) <= 5


def private_names(sources):
    """The private attributes and imports that `sources` use, but do not define."""
    used, defined = set(), {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}  # of named tuples
    for node in (node for source in sources for node in ast.walk(ast.parse(source))):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                defined.add(name)
            case ast.Attribute(attr=name, value=ast.Name(id="self"), ctx=ast.Store()):
                defined.add(name)
            case ast.Attribute(attr=name) | ast.alias(name=name) | ast.ImportFrom(module=str(name)):
                used.update(name.split("."))
            case ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[_, ast.Constant(value=name), *_]):
                used.add(name)
    return {name for name in used - defined if re.fullmatch(r"_[^_].*", name)}


def test_private_names_are_found():
    source = """
import torch._dynamo
from torch.utils._pytree import _leaves
def _ours(self): return torch._C, self._forward_hooks, self._ours, getattr(self, "_modules"), self.__dict__
"""
    assert private_names([source]) == {"_dynamo", "_pytree", "_leaves", "_C", "_forward_hooks", "_modules"}


def test_the_package_uses_no_private_name_of_another_library():
    assert private_names(path.read_text() for path in PACKAGE.rglob("*.py")) == set()
