"""Reading a photo as the picture that a person sees."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, PngImagePlugin, UnidentifiedImageError
from pillow_heif import register_heif_opener

from fgvc_layers.workflow.data.files import Photo

register_heif_opener()
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # Photoshop writes megabytes of XMP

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


def open_photo(source: Photo, min_side: int | None = None) -> Image.Image:
    """Read a path, a PIL image, encoded bytes or a uint8 array as upright 8-bit sRGB, over white.

    Args:
        min_side: Lets a large JPEG be decoded at a fraction of its size, down to this side.
    """
    with naming_the_photo(source), _opened(source) as photo:
        full_height, tags = photo.height, getattr(photo, "tag_v2", {})
        # Not the caller's image, which must stay as it is; nor a HEIC, whose draft is its thumbnail.
        if min_side is not None and photo is not source and photo.format in ("JPEG", "MPO"):
            photo.draft(None, (min_side, min_side))
        seen = _as_seen(_upright(photo), tags)
    if isinstance(source, (str, os.PathLike)) and Path(source).parts[-4:-1] == (
        AIRCRAFT_FOLDER,
        "data",
        "images",
    ):
        return seen.crop((0, 0, seen.width, int(seen.height * (full_height - _AIRCRAFT_STRIP) / full_height)))
    return seen


def _opened(source: Photo) -> Any:
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.shape[2:] not in ((), (3,), (4,)) or source.ndim < 2:
            raise ValueError(f"an array must be uint8 (H, W, 3), got {source.dtype} {source.shape}")
        return Image.fromarray(source)
    if isinstance(source, Image.Image):
        return nullcontext(source)
    return Image.open(source if isinstance(source, (str, os.PathLike)) else io.BytesIO(source))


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
    photo.load()  # which turns a TIFF already
    # Not `exif_transpose`: it writes every tag back, and so fails on any odd one.
    with suppress(Exception):  # viewers, too, show a photo whose metadata is damaged
        return photo.transpose(_UPRIGHT[photo.getexif()[ExifTags.Base.Orientation]])
    return photo.copy()


def _as_seen(photo: Image.Image, tiff_tags: Any) -> Image.Image:
    profile = photo.info.get("icc_profile")
    if photo.mode[0] in "IF":  # Pillow's own conversion clips these at 255, which leaves a white sheet
        photo = _to_8_bits(photo, tiff_tags)
    if photo.has_transparency_data:
        photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
    if photo.mode not in ("RGB", "CMYK"):
        photo = photo.convert("RGB")
    if profile:
        with suppress(ImageCms.PyCMSError, OSError):  # viewers, too, ignore a profile that does not fit
            photo = _to_srgb(profile, photo.mode).apply(photo)
    return photo if photo.mode == "RGB" else photo.convert("RGB")


def _to_8_bits(photo: Image.Image, tiff_tags: Any) -> Image.Image:
    values, (bits, *_) = (
        np.asarray(photo),
        tiff_tags.get(ExifTags.Base.BitsPerSample, (16 if ";16" in photo.mode else 32,)),
    )
    is_signed = (
        tiff_tags.get(ExifTags.Base.SampleFormat, (1 if tiff_tags else 2,))[0] == 2 and photo.mode == "I"
    )
    values = np.nan_to_num(
        values.view(np.uint32) if photo.mode == "I" and not is_signed else values, posinf=0
    )
    # Floats and 32-bit integers state no white, so take the lowest usual one that the values allow.
    whites = (1, 255, 65535, 2 ** (32 - is_signed) - 1) if bits >= 32 else (2 ** (bits - is_signed) - 1,)
    white = next((white for white in whites if values.max() <= 1.05 * white), values.max())
    grey = (values * (255 / white)).round().clip(0, 255).astype(np.uint8)
    return Image.fromarray(
        255 - grey if tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == 0 else grey
    )


@lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform:
    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    # NOCACHE: a transform is shared between threads.
    return ImageCms.buildTransform(
        source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
    )
