"""Finding photos in folders, and saying what was skipped."""

import io
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fgvc_layers.models.saving import CONFIG_FILE, WEIGHTS_FILE
from fgvc_layers.workflow.progress import log

StrPath = str | os.PathLike[str]
Photo = StrPath | Image.Image | bytes | np.ndarray
_IN_MEMORY = (Image.Image, bytes, bytearray, memoryview, np.ndarray)

RUN_FILE, LOCK_FILE = "run.json", ".lock"

_READABLE = ".jpg .jpeg .jpe .jfif .png .webp .avif .heic .heif .bmp .gif .tif .tiff .jp2 .ppm .pgm"
# Pillow cannot read JPEG XL. It counts as a photo, so that it is reported as unreadable.
_SUFFIXES = (*_READABLE.split(), ".jxl")
_CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini")


@dataclass(eq=False)
class Folder:
    """A folder's photos and subfolders, in a fixed order."""

    path: Path
    photos: list[Path] = field(default_factory=list)
    folders: list["Folder"] = field(default_factory=list)

    def all_photos(self) -> list[Path]:
        below = [photo for folder in self.folders for photo in folder.all_photos()]
        return sorted(self.photos + below, key=lambda path: path.parts) if below else self.photos


def scan(root: Path) -> Folder:
    """List a folder to any depth, following links but not round a loop."""
    others, runs = list[Path](), list[Path]()

    def visit(path: Path, above: tuple[Path, ...]) -> Folder | None:
        """None for a run or a saved model, and for a folder that holds nothing else."""
        folder, real, runs_before = Folder(path), path.resolve(), len(runs)
        if real in above:
            return None
        entries = sorted(os.scandir(path), key=lambda entry: entry.name)
        names = {entry.name for entry in entries}
        if above and (RUN_FILE in names or names == {LOCK_FILE} or {CONFIG_FILE, WEIGHTS_FILE} <= names):
            runs.append(path)
            return None
        for entry in entries:
            if entry.name[0] == "." or entry.name in _CLUTTER:
                continue
            found = path / entry.name
            if entry.is_dir():
                folder.folders += filter(None, [visit(found, (*above, real))])
            elif entry.name.lower().endswith(_SUFFIXES):
                folder.photos.append(found)
            elif entry.is_symlink() and not found.exists():
                raise FileNotFoundError(f"{found} is a link to the missing {found.readlink()}; mount that")
            else:
                others.append(found)
        return None if len(runs) > runs_before and not folder.all_photos() else folder

    folder = visit(root, ()) or Folder(root)
    report_skipped(others, "file(s) without a photo's suffix")
    report_skipped(runs, "run(s) or saved model(s)")
    return folder


def report_skipped(paths: Any, what: str) -> None:
    if len(paths):
        log.warning("skipping %d %s, such as %s", len(paths), what, paths[0])


def find_photos(sources: Photo | Iterable[Photo]) -> list[Any]:
    """Expand one or more photos and folders into a list of `Path`s and photos in memory."""
    found: list[Any] = []
    is_array_of_paths = isinstance(sources, np.ndarray) and sources.dtype.kind in "UO"
    is_one = isinstance(sources, (str, io.IOBase, *_IN_MEMORY)) and not is_array_of_paths
    for source in sources if isinstance(sources, Iterable) and not is_one else [sources]:
        if isinstance(source, _IN_MEMORY):
            found.append(check_array(source) if isinstance(source, np.ndarray) else source)
        elif not isinstance(source, (str, os.PathLike)):
            raise TypeError(f"a photo must be a path, a PIL image, bytes or an array, got {type(source)}")
        elif not (path := Path(source)).exists():
            raise FileNotFoundError(f"no such photo or folder: {path}")
        elif photos := (scan(path).all_photos() if path.is_dir() else [path]):
            found += photos
        else:
            raise ValueError(f"{path} holds no photos ({_READABLE})")
    if not found:
        raise ValueError("give at least one photo or folder, got none")
    return found


def check_array(array: np.ndarray) -> np.ndarray:
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)) or not array.size:
        raise ValueError(f"an array must be uint8 (H, W, 3), got {array.dtype} {array.shape}")
    return array
