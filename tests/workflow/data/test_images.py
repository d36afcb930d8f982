import struct

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from fgvc_layers.workflow import open_photo
from fgvc_layers.workflow.data.files import find_photos
from fgvc_layers.workflow.data.fingerprints import Fingerprints, check_photos
from fgvc_layers.workflow.data.samples import Sample
from tests import tiny


def picture():
    pixels = np.zeros((32, 48, 3), np.uint8)
    pixels[:16, :16], pixels[:16, 16:], pixels[16:] = (204, 51, 51), (51, 153, 204), (255, 255, 255)
    return Image.fromarray(pixels)


def with_hidden_pixels():
    pixels = np.array(picture().convert("RGBA"))
    pixels[16:] = (9, 200, 9, 0)
    return Image.fromarray(pixels)


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def sixteen_bit(dtype="<u2"):
    return Image.fromarray((np.array(picture().convert("L"), np.uint16) * 257).astype(dtype))


# The orientation, and a resolution that is typed as text.
ODD_EXIF = b"Exif\0\0II*\0" + struct.pack("<IHHHI4sHHI4sI", 8, 2, 0x112, 3, 1, b"\6", 0x11A, 2, 3, b"72", 0)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
SAVED_AS = {
    "palette.GIF": (picture().quantize(), {}),
    "alpha.png": (with_hidden_pixels(), {}),
    "palette with alpha.png": (with_hidden_pixels().quantize(), {}),
    "cmyk.JPG": (picture().convert("CMYK"), {"quality": 100}),
    "写真.webp": (picture(), {"lossless": True}),
    "turned.jpeg": (picture().rotate(90, expand=True), {"exif": exif(6), "quality": 100, "subsampling": 0}),
    "turned.tiff": (picture().rotate(-90, expand=True), {"exif": exif(8)}),
    "mirrored.png": (picture().transpose(Image.Transpose.FLIP_LEFT_RIGHT), {"exif": exif(2)}),
    "profile.png": (picture(), {"icc_profile": SRGB}),
    "broken profile.png": (picture(), {"icc_profile": b"junk"}),
    "grey.jpg": (picture().convert("L"), {"quality": 100}),
    "grey with alpha.png": (with_hidden_pixels().convert("LA"), {}),
    "grey 16.png": (sixteen_bit(), {}),
    "grey 16.pgm": (sixteen_bit(), {}),
    "grey 16 big-endian.tif": (sixteen_bit(">u2"), {}),
    "grey float.tif": (Image.fromarray(np.array(picture().convert("L"), np.float32) / 255), {}),
    "grey float to 65535.tif": (Image.fromarray(np.array(picture().convert("L"), np.float32) * 257), {}),
    "grey int32.tif": (Image.fromarray(np.array(picture().convert("L"), np.int32)), {}),
    "grey int32 to 65535.tif": (sixteen_bit("<i4"), {}),
    "odd tag.jpg": (picture().rotate(90, expand=True), {"exif": ODD_EXIF, "quality": 100, "subsampling": 0}),
    "broken exif.png": (picture(), {"exif": b"Exif\0\0junk"}),
    "phone.HEIC": (picture(), {"quality": -1, "chroma": 444, "matrix_coefficients": 0}),
    "turned.heic": (
        picture().rotate(90, expand=True),
        {"exif": exif(6).tobytes(), "quality": -1, "chroma": 444, "matrix_coefficients": 0},
    ),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_gives_the_picture_that_a_person_sees(name, tmp_path):
    image, options = SAVED_AS[name]
    image.save(tmp_path / name, **options)
    (found,) = find_photos(tmp_path)
    expected = picture().convert("L" if name.startswith("grey") else "RGB").convert("RGB")
    np.testing.assert_allclose(np.array(open_photo(found), int), np.array(expected, int), atol=2)


def test_a_colour_profile_is_applied(tmp_path):
    # A profile whose red and blue primaries trade places shows red values as blue.
    swapped = SRGB.replace(b"rXYZ", b"tXYZ").replace(b"bXYZ", b"rXYZ").replace(b"tXYZ", b"bXYZ")
    picture().save(tmp_path / "a.png", icc_profile=swapped)
    np.testing.assert_allclose(
        np.array(open_photo(tmp_path / "a.png"), int), np.array(picture())[..., ::-1], atol=2
    )


def test_clutter_is_skipped_and_links_do_not_loop(tmp_path):
    for name in (
        "._a.jpg",
        ".DS_Store",
        "Thumbs.db",
        "notes.txt",
        "__MACOSX/a.jpg",
        ".cache/a.jpg",
        "x.jpg/a.JPG",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "loop").symlink_to(tmp_path)
    assert find_photos(tmp_path) == [tmp_path / "x.jpg" / "a.JPG"]


def test_every_unreadable_photo_is_named(tmp_path):
    Image.effect_noise((256, 256), 50).save(tmp_path / "whole.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "whole.jpg").read_bytes()[:9000])
    (tmp_path / "empty.png").touch()
    (tmp_path / "phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    (tmp_path / "link.jpg").symlink_to(tmp_path / "gone.jpg")
    with pytest.raises(ValueError, match=r"cut.jpg.*truncated.*3 more.*empty.png.*link.jpg.*phone.HEIC"):
        check_photos([Sample(path, "a") for path in find_photos(tmp_path)], Fingerprints.of())


def test_a_check_does_not_decode_known_photos(tmp_path, monkeypatch):
    samples = [Sample(tiny.write(tiny.scene(n), tmp_path / f"{n}.jpg"), "a") for n in range(3)]
    expected, decoded = check_photos(samples, Fingerprints.of()), []
    monkeypatch.setattr(
        "fgvc_layers.workflow.data.fingerprints.open_photo",
        lambda path, side: decoded.append(path.name) or open_photo(path, side),
    )
    found = check_photos(samples, known=expected[[2, 0]] + Fingerprints.of(expected.digests[1:2]))
    assert decoded == ["1.jpg"]
    assert (found.digests == expected.digests).all()
    assert (found.thumbnails == expected.thumbnails).all()


def test_the_pixel_limit_is_stated(tmp_path):
    (tmp_path / "vast.pgm").write_bytes(b"P5 20000 20000 255\n")
    with pytest.raises(ValueError, match="vast.pgm.*400000000 pixels.*limit of 178956970"):
        open_photo(tmp_path / "vast.pgm")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation(orientation, tmp_path):
    picture().save(tmp_path / "a.png", exif=exif(orientation))
    with Image.open(tmp_path / "a.png") as photo:
        assert open_photo(tmp_path / "a.png").tobytes() == ImageOps.exif_transpose(photo).tobytes()


@pytest.mark.parametrize("min_side", [None, 40])
def test_aircrafts_copyright_strip_is_cut_off(min_side, tmp_path):
    path = tmp_path / "fgvc-aircraft-2013b" / "data" / "images" / "1.jpg"
    path.parent.mkdir(parents=True)
    photo = Image.new("RGB", (400, 340), "black")
    photo.paste("white", (0, 0, 400, 320))
    photo.save(path)
    seen = open_photo(path, min_side)
    assert (seen.height / seen.width, np.array(seen).min()) == (0.8, 255)


def grey_tiff(values, bits, kind, zero_is_white):
    """An uncompressed TIFF, in forms that Pillow cannot write. `kind` is numpy's: "u", "i" or "f"."""
    if bits == 12:
        data = np.packbits(values.astype(int)[..., None] >> np.arange(11, -1, -1) & 1).tobytes()
    else:
        data = values.astype(f"<{kind}{bits // 8}").tobytes()
    height, width = values.shape
    tags = {256: width, 257: height, 258: bits, 259: 1, 262: not zero_is_white, 273: 8, 277: 1, 278: height}
    tags |= {279: len(data), 339: "_uif".index(kind)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return (
        struct.pack("<4sI", b"II*", 8 + len(data)) + data + struct.pack("<H", len(tags)) + entries + bytes(4)
    )


@pytest.mark.parametrize(
    ("bits", "kind", "black", "white"),
    [
        (8, "u", 255, 0),
        (16, "u", 65535, 0),
        (32, "f", 1, 0),
        (12, "u", 0, 4095),
        (16, "i", 0, 32767),
        (16, "i", -32768, 32767),
        (32, "u", 0, 2**32 - 1),
        (32, "i", 0, 2**31 - 1),
        (32, "i", -(2**31), 2**31 - 1),
        (32, "f", -1, 1),
    ],
)
def test_grey_tiffs_of_any_depth_and_sign(bits, kind, black, white):
    grey = np.arange(256).reshape(16, 16)
    tiff = grey_tiff(black + grey / 255 * (white - black), bits, kind, zero_is_white=black > white)
    np.testing.assert_allclose(np.array(open_photo(tiff), int)[..., 0], grey, atol=1)


def test_a_png_with_megabytes_of_xmp(tmp_path):
    info = PngImagePlugin.PngInfo()
    info.add_itxt("XML:com.adobe.xmp", "<rdf:li>xmp.did:0123456789</rdf:li>" * 200_000, zip=True)
    picture().save(tmp_path / "a.png", pnginfo=info)
    assert open_photo(tmp_path / "a.png").tobytes() == picture().tobytes()


def test_a_heic_is_not_swapped_for_its_thumbnail(tmp_path):
    tiny.scene(0, (256, 192)).save(tmp_path / "a.heic", thumbnails=[64])
    with Image.open(tmp_path / "a.heic") as photo:
        assert photo.info["thumbnails"] == [64]
    assert open_photo(tmp_path / "a.heic", min_side=32).size == (256, 192)
