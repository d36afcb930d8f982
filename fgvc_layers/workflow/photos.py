"""Finding photos, and reading each as the picture that a person sees."""

import hashlib
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError
from tqdm import tqdm

StrPath = str | os.PathLike[str]

_READABLE = ".jpg .jpeg .jpe .jfif .png .webp .avif .bmp .gif .tif .tiff .jp2 .ppm .pgm"
# Pillow needs a plug-in for these. They are photos all the same: better named than silently left out.
_NEED_PLUGIN = ".heic .heif .jxl"
_SUFFIXES = frozenset(f"{_READABLE} {_NEED_PLUGIN}".split())
_CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")


def visible(folder: Path) -> list[Path]:
    """A folder's entries in a fixed order, without hidden files and what file managers leave behind."""
    entries = (entry for entry in folder.iterdir() if entry.name[0] != "." and entry.name not in _CLUTTER)
    return sorted(entries, key=lambda entry: entry.name)


def is_photo(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not path.is_dir()


def photos_below(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every photo in `folder` and its subfolders, following links but not round a loop."""
    real = folder.resolve()
    for entry in () if real in above else visible(folder):
        if is_photo(entry):
            yield entry
        elif entry.is_dir():
            yield from photos_below(entry, (*above, real))


def find_photos(sources: StrPath | Iterable[StrPath]) -> list[Path]:
    """Expand one or more photos and folders into a list of photos."""
    found: list[Path] = []
    for source in map(Path, [sources] if isinstance(sources, (str, os.PathLike)) else sources):
        if not source.exists():
            raise FileNotFoundError(f"no such photo or folder: {source}")
        photos = list(photos_below(source)) if source.is_dir() else [source]
        if not photos:
            raise ValueError(f"{source} holds no photos ({_READABLE})")
        found += photos
    if not found:
        raise ValueError("give at least one photo or folder, got none")
    return found


def open_photo(path: StrPath, min_side: int | None = None) -> Image.Image:
    """Read a photo as upright 8-bit sRGB, with any transparency laid over white.

    Args:
        min_side: Lets a large JPEG be decoded at a fraction of its size, down to this side.
    """
    try:
        with Image.open(path) as photo:
            if min_side is not None:
                photo.draft(None, (min_side, min_side))
            return _as_seen(ImageOps.exif_transpose(photo))
    except UnidentifiedImageError as error:
        raise ValueError(
            f"cannot read {path}: not an image that Pillow knows; convert or remove it"
        ) from error
    except Exception as error:  # Pillow's decoders raise many kinds
        raise ValueError(f"cannot read {path}: {error}") from error


def check_photos(paths: Sequence[Path], progress: bool = True) -> list[str]:
    """Decode every photo, to name the unreadable ones now. Returns a digest of each file's bytes."""

    def check(path: Path) -> str | ValueError:
        try:
            open_photo(path, min_side=1)
        except ValueError as error:
            return error
        return hashlib.sha256(path.read_bytes()).hexdigest()[:16]

    with ThreadPoolExecutor() as threads:
        results = list(progress_bar(threads.map(check, paths), "checking photos", progress, len(paths)))
    failed = [(path, error) for path, error in zip(paths, results, strict=True) if not isinstance(error, str)]
    if failed:
        others = ", ".join(str(path) for path, _ in failed[1:20]) + (", ..." if len(failed) > 20 else "")
        raise ValueError(f"{failed[0][1]}" + (f" ({len(failed) - 1} more: {others})" if others else ""))
    return [str(digest) for digest in results]


def progress_bar(items: Iterable, label: str, show: bool = True, total: int | None = None) -> tqdm:
    """A bar that shows on a terminal only, and leaves nothing behind."""
    return tqdm(items, desc=label, total=total, leave=False, disable=None if show else True)


def _as_seen(photo: Image.Image) -> Image.Image:
    profile = photo.info.get("icc_profile")
    if photo.mode[0] in "IF":  # Pillow's own conversion clips these at 255, which leaves a white sheet
        values = np.asarray(photo, dtype=np.float32)
        white = 1 if photo.mode == "F" and values.max() <= 1 else 65535 if photo.mode != "F" else 255
        photo = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if photo.has_transparency_data:
        photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
    if photo.mode not in ("RGB", "CMYK"):
        photo = photo.convert("RGB")
    if profile:
        with suppress(ImageCms.PyCMSError, OSError):  # viewers, too, ignore a profile that does not fit
            photo = _to_srgb(profile, photo.mode).apply(photo)
    return photo if photo.mode == "RGB" else photo.convert("RGB")


@lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform:
    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    # NOCACHE: a transform is shared between threads.
    return ImageCms.buildTransform(
        source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
    )
