"""Reading a photo as the picture that a person sees."""

import io
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageCms, PngImagePlugin, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from PIL.Image import Transpose
from pillow_heif import register_heif_opener

from fgvc_layers.workflow.data.files import Photo, check_array

register_heif_opener()
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # Photoshop writes megabytes of XMP

AIRCRAFT_FOLDER = "fgvc-aircraft-2013b"
_AIRCRAFT_STRIP = 20  # pixels of copyright notice, which its makers ask to be cut off
_CALLERS_IMAGE = threading.Lock()  # it may be listed twice, and Pillow loads it lazily
# What sets a photo upright, for each EXIF orientation.
_UPRIGHT = {2: Transpose.FLIP_LEFT_RIGHT, 3: Transpose.ROTATE_180, 4: Transpose.FLIP_TOP_BOTTOM}
_UPRIGHT |= {5: Transpose.TRANSPOSE, 6: Transpose.ROTATE_270, 7: Transpose.TRANSVERSE, 8: Transpose.ROTATE_90}


def open_photo(source: Photo, min_side: int | None = None) -> Image.Image:
    """Read a path, a PIL image, encoded bytes or a uint8 array as upright 8-bit sRGB, over white.

    Args:
        min_side: Lets a large JPEG be decoded at a fraction of its size, down to this side.
    """
    with naming_the_photo(source):
        if isinstance(source, Image.Image):
            with _CALLERS_IMAGE:
                return _as_seen(source)
        if isinstance(source, np.ndarray):
            return _as_seen(Image.fromarray(check_array(source)))
        file = Path(source) if isinstance(source, (str, os.PathLike)) else io.BytesIO(source)
        with Image.open(file) as photo:
            full_height = photo.height
            if min_side is not None and photo.format in ("JPEG", "MPO"):  # a HEIC's draft is its thumbnail
                photo.draft(None, (min_side, min_side))
            seen = _as_seen(photo)
    if isinstance(file, Path) and file.parts[-4:-1] == (AIRCRAFT_FOLDER, "data", "images"):
        return seen.crop((0, 0, seen.width, int(seen.height * (full_height - _AIRCRAFT_STRIP) / full_height)))
    return seen


@contextmanager
def naming_the_photo(source: Photo) -> Iterator[None]:
    name = source if isinstance(source, (str, os.PathLike)) else f"the {type(source).__name__} in memory"
    try:
        yield
    except UnidentifiedImageError as error:
        raise ValueError(f"cannot read {name}: not an image that Pillow knows; convert it") from error
    except Exception as error:  # Pillow's decoders raise many kinds
        raise ValueError(f"cannot read {name}: {error}") from error


def _upright(photo: Image.Image) -> Image.Image:
    photo.load()  # this applies a TIFF's orientation
    # Not `exif_transpose`: it writes every tag back, and so fails on any odd one.
    with suppress(Exception):  # viewers, too, show a photo whose metadata is damaged
        return photo.transpose(_UPRIGHT[photo.getexif()[Tag.Orientation]])
    return photo.copy()


def _as_seen(source: Image.Image) -> Image.Image:
    photo, profile = _upright(source), source.info.get("icc_profile")
    if photo.mode[0] in "IF":  # Pillow's own conversion clips these at 255, which leaves a white sheet
        photo = _to_8_bits(photo, getattr(source, "tag_v2", {}))
    if photo.has_transparency_data:
        photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
    if photo.mode not in ("RGB", "CMYK"):
        photo = photo.convert("RGB")
    if profile:
        with suppress(ImageCms.PyCMSError, OSError):  # viewers, too, ignore a profile that does not fit
            photo = _to_srgb(profile, photo.mode).apply(photo)
    return photo if photo.mode == "RGB" else photo.convert("RGB")


def _to_8_bits(photo: Image.Image, tiff_tags: Any) -> Image.Image:
    bits = tiff_tags.get(Tag.BitsPerSample, [16 if ";16" in photo.mode else 32])[0]
    is_signed = photo.mode == "I" and (not tiff_tags or tiff_tags.get(Tag.SampleFormat, [1])[0] == 2)
    values = np.nan_to_num(np.asarray(photo), posinf=0, neginf=0)
    values = values.view(np.uint32) if photo.mode == "I" and not is_signed else values
    # Floats and 32-bit integers state no white, so take the lowest usual one that the values allow.
    whites = (*((1, 255, 65535) if bits >= 32 else ()), 2 ** (bits - is_signed) - 1)
    white = next((white for white in whites if values.max() <= 1.05 * white), values.max())
    black = -white if -1.05 * white <= values.min() < -0.05 * white else 0  # a range centred on zero
    grey = np.interp(values, (black, white), (0, 255)).round().astype(np.uint8)
    return Image.fromarray(255 - grey if tiff_tags.get(Tag.PhotometricInterpretation) == 0 else grey)


@lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform:
    source, target = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
    # NOCACHE: a transform is shared between threads.
    return ImageCms.buildTransform(source, target, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
