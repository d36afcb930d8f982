"""Writing a command's result, and never over a file of the user's."""

import hashlib
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from fgvc_layers.models.saving import replacing


def check_output(path: Path) -> None:
    """Refuse a path that holds anything but a result of ours, unchanged since."""
    if path.is_dir() or (path.exists() and path.stat().st_size and not _receipt(path).exists()):
        raise FileExistsError(
            f"that would overwrite {path}, which fgvc-layers did not write or which has changed since; "
            "remove it, or choose another name"
        )


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yield a path to write, which becomes `path` once it is whole."""
    check_output(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        yield partial
    with suppress(OSError):  # without a receipt, the file is merely never overwritten
        receipt = _receipt(path)
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()


def _receipt(path: Path) -> Path:
    """An empty file in torch's cache, named after a result's bytes: a CSV has no room for a signature."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return Path(torch.hub.get_dir()).parent / "fgvc_layers" / digest.hexdigest()


def printable(text: str) -> str:
    """Spell out what, in a file's or class's name, would act as terminal codes or break a document."""
    is_code = [unicodedata.category(c) in ("Cc", "Cs") or c in "\ufffe\uffff" for c in text]
    return "".join(ascii(c)[1:-1] if code else c for c, code in zip(text, is_code, strict=True))
