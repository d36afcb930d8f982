"""Reading a photo as the picture that a person sees."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError
from pillow_heif import register_heif_opener

from fgvc_layers.workflow.data.files import StrPath

register_heif_opener()

AIRCRAFT_FOLDER = "fgvc-aircraft-2013b"
_AIRCRAFT_STRIP = 20  # pixels of copyright notice, which its makers ask to be cut off
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_photo(path: StrPath, min_side: int | None = None) -> Image.Image:
    """Read a photo as upright 8-bit sRGB, with any transparency laid over white.

    Args:
        min_side: Lets a large JPEG be decoded at a fraction of its size, down to this side.
    """
    with naming_the_photo(path):
        with Image.open(path) as photo:
            full_height = photo.height
            if min_side is not None:
                photo.draft(None, (min_side, min_side))
            seen = _as_seen(_upright(photo))
        if AIRCRAFT_FOLDER in str(path) and Path(path).parts[-4:-1] == (AIRCRAFT_FOLDER, "data", "images"):
            return seen.crop(
                (0, 0, seen.width, int(seen.height * (full_height - _AIRCRAFT_STRIP) / full_height))
            )
        return seen


def is_whole_jpeg(path: Path) -> bool:
    """Whether the file has a JPEG's header and its last marker, which a broken copy or download loses."""
    with naming_the_photo(path), path.open("rb") as file, Image.open(file) as photo:
        file.seek(-2, io.SEEK_END)
        return photo.format in ("JPEG", "MPO") and file.read() == b"\xff\xd9"


@contextmanager
def naming_the_photo(path: StrPath) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError as error:
        raise ValueError(
            f"cannot read {path}: not an image that Pillow knows; convert or remove it"
        ) from error
    except Exception as error:  # Pillow's decoders raise many kinds
        raise ValueError(f"cannot read {path}: {error}") from error


def _upright(photo: Image.Image) -> Image.Image:
    photo.load()  # which turns a TIFF already
    # Not `exif_transpose`: it writes every tag back, and so fails on any odd one.
    with suppress(Exception):  # viewers, too, show a photo whose metadata is damaged
        return photo.transpose(_UPRIGHT[photo.getexif()[ExifTags.Base.Orientation]])
    return photo.copy()


def _as_seen(photo: Image.Image) -> Image.Image:
    profile = photo.info.get("icc_profile")
    if photo.mode[0] in "IF":  # Pillow's own conversion clips these at 255, which leaves a white sheet
        values = np.nan_to_num(np.asarray(photo, dtype=np.float32), posinf=0)
        # Floats and 32-bit integers state no white, so take the lowest usual one that the values allow.
        whites = (65535,) if ";16" in photo.mode else (1, 255, 65535)
        white = next((white for white in whites if values.max() <= 1.05 * white), values.max())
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
