import shutil
from itertools import product

import numpy as np
import pytest
from PIL import ImageEnhance, ImageOps

from fgvc_layers.workflow.data.duplicates import number_duplicates
from fgvc_layers.workflow.data.fingerprints import Fingerprints
from tests.tiny import COLOURS, scene, write, write_photos
from tests.workflow.data.helpers import NONE, before_a_camera, in_a_dish, split

DUPLICATES = {
    "copy": lambda picture: [("png", picture)] * 2,
    "re-save": lambda picture: [("png", picture), ("jpg", picture.resize((72, 54)))],
    "mirror": lambda picture: [("png", picture), ("png", ImageOps.mirror(picture))],
    "burst": lambda picture: [("jpg", frame) for frame in burst(picture, 10)],
    "long burst": lambda picture: [("jpg", frame) for frame in burst(picture, 20)],
}
ALTERED = {
    "cropped": lambda picture: [picture, picture.crop((18, 12, 96, 72)), picture.crop((0, 0, 76, 58))],
    "rotated": lambda picture: [picture.rotate(angle) for angle in (0, -15, 15)],
}


def burst(picture, frames):
    """A pan, whose first frame and last are unlike each other."""
    crops = (picture.crop((left, 0, 76 + left, 72)) for left in range(0, 20, 20 // frames))
    return [ImageEnhance.Brightness(crop).enhance(1 + n / 100) for n, crop in enumerate(crops)]


def features_of(path, noise=0.3):
    """As a backbone's: the files FRAME-NUMBER of one NUMBER are alike, and so, less, are those of a class."""
    frame, number = map(int, path.stem.split("-"))
    seeds = ([0, *path.parent.name.encode()], [1, number], [2, number, frame])
    return np.dot((1, 1, noise), [np.random.default_rng(seed).normal(size=64) for seed in seeds])


def originals(sides):
    return [len({path.stem.split("-")[1] for path in side.paths}) for side in sides]


def drawn(seeds, features=None, labels=None):
    """Fingerprints of different files, with the thumbnails of these scenes."""
    columns = {"thumbnails": np.stack([np.array(scene(seed, (12, 12))) for seed in seeds])}
    columns |= {} if features is None else {"features": features.astype(np.float32)}
    return Fingerprints.of([*map(str, range(len(seeds)))], labels=labels or ["a"] * len(seeds), **columns)


def test_the_hold_out_is_seeded_and_stratified(photos):
    train, val = split(photos)
    assert sorted(val.labels) == sorted([*COLOURS] * 2)
    assert len({*train.paths, *val.paths}) == len(train) + len(val) == 30
    assert [*split(photos)[1].paths] == [*val.paths] != [*split(photos, seed=1)[1].paths]


@pytest.mark.parametrize("features", [None, features_of])
@pytest.mark.parametrize("kind", DUPLICATES)
def test_duplicates_stay_on_one_side(kind, features, tmp_path):
    for number in range(20):
        for frame, (suffix, picture) in enumerate(DUPLICATES[kind](scene(number))):
            write(picture, tmp_path / str(number % 2) / f"{frame}-{number}.{suffix}")
    assert originals(split(tmp_path, features_of=features)) == [16, 4]


@pytest.mark.parametrize("kind", ALTERED)
def test_features_find_the_copies_that_thumbnails_miss(kind, tmp_path):
    for number in range(20):
        for frame, picture in enumerate(ALTERED[kind](scene(number))):
            write(picture, tmp_path / str(number % 2) / f"{frame}-{number}.png")
    assert sum(originals(split(tmp_path))) > 20
    assert originals(split(tmp_path, features_of=features_of)) == [16, 4]


def a_camera_for_each_class(number):
    return before_a_camera(number, backdrop=1000 + number % 2)


@pytest.mark.parametrize(
    ("draw", "count"), [*product([before_a_camera, in_a_dish], [3, 30]), (a_camera_for_each_class, 30)]
)
def test_a_shared_backdrop_is_no_duplicate(draw, count, tmp_path):
    for number in range(2 * count):
        write(draw(number), tmp_path / str(number % 2) / f"0-{number}.png")
    train, val = split(tmp_path, features_of=features_of)
    assert len(val) == 2 * round(count / 5)
    assert len(set(number_duplicates(train + val, NONE)[1])) == 2 * count


def test_tight_classes_before_one_camera_are_no_bursts(tmp_path):
    for number in range(40):
        write(before_a_camera(number), tmp_path / str(number % 2) / f"0-{number}.png")
    rng = np.random.default_rng(0)
    _, val = split(
        tmp_path, features_of=lambda path: np.eye(64)[int(path.parent.name)] + rng.normal(0, 0.01, 64)
    )
    assert len(val) == 8


def test_two_photos_a_class_are_two_though_the_classes_differ_far_more():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(10, 64)).repeat(2, 0) + rng.normal(0, 0.4, (20, 64))
    photos = drawn(range(20), features, [str(n // 2) for n in range(20)])
    assert len(set(number_duplicates(photos, NONE)[1])) == 20


@pytest.mark.parametrize("others", [10, 40])
def test_a_class_that_is_one_burst_is_not_split(others, tmp_path):
    for frame, picture in enumerate(burst(scene(99), 20)):
        write(picture, tmp_path / "burst" / f"{frame}-99.jpg")
    for number in range(others):
        write(scene(number), tmp_path / "varied" / f"0-{number}.png")
    _, val = split(tmp_path, features_of=lambda path: features_of(path, noise=0.15))
    assert [*val.labels] == ["varied"] * (others // 5)


def test_a_chain_of_look_alikes_is_capped():
    angles = np.linspace(0, 2 * np.pi, 60, endpoint=False)
    photos = drawn(range(60), np.stack([np.cos(angles), np.sin(angles)], axis=1))
    assert 2 < np.bincount(number_duplicates(photos, NONE)[1]).max() <= 12


def test_a_named_group_stays_on_one_side_across_classes(tmp_path):
    rows = [
        f"{write(scene(n), tmp_path / f'{n}.png').name},c{n % 3},{'Site' if n % 2 else 'site '} {n // 6}"
        for n in range(60)
    ]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,group", *rows]))
    assert [len(set(side.groups)) for side in split(tmp_path / "labels.csv")] == [8, 2]


def test_classes_that_cannot_be_validated_are_named_and_trained_on_whole(tmp_path, caplog):
    for n in range(10):
        write(scene(n), tmp_path / "common" / f"0-{n}.png")
        write(scene(50, (96 + n, 72)), tmp_path / "one photo" / f"{n}-50.png")
        write(scene(60 + n % 2), tmp_path / "rare" / f"0-{60 + n % 2}.png")
    _, val = split(tmp_path, features_of=lambda path: features_of(path, noise=0.05))
    assert [*val.labels] == ["common"] * 2
    assert "2 class(es) cannot be validated" in caplog.text
    assert "'one photo' (10), 'rare' (2)" in caplog.text


@pytest.mark.parametrize("name", ["again.png", "again.jpg"])
def test_one_photo_under_two_labels_is_named(name, tmp_path, caplog):
    paths = [write(scene(n), tmp_path / "ab"[n % 2] / f"{n}.png") for n in range(20)]
    split(tmp_path)
    assert "two labels" not in caplog.text
    again = write(scene(0), tmp_path / "b" / name)
    split(tmp_path)
    assert f"1 photo(s) appear under two labels; keep one of {paths[0]} and {again}" in caplog.text


def test_given_splits_stand_and_their_duplicates_are_counted(tmp_path, caplog):
    write_photos(tmp_path / "train", 2)
    for name in ("val", "test"):
        shutil.copytree(tmp_path / "train", tmp_path / name)
    write(scene(0), tmp_path / "val" / "red" / "fresh.png")
    assert [path.parents[1].name for path in split(tmp_path)[1].paths] == ["val"] * 7
    assert "6 of the 7 validation photos" in caplog.text


@pytest.mark.parametrize("measure", ["thumbnails", "features"])
def test_duplicates_are_found_in_a_class_too_large_to_compare_all_pairs(measure):
    rng, count = np.random.default_rng(0), 1500
    if measure == "features":
        features = np.tile(rng.normal(size=(count, 64)), (2, 1)) + rng.normal(0, 0.3, (2 * count, 64))
        photos = drawn(range(2 * count), features)
    else:
        photos = drawn([*range(count)] * 2)
        photos.thumbnails[count:] = (photos.thumbnails[count:] + rng.normal(0, 8, (count, 12, 12, 3))).clip(
            0, 255
        )
        photos.thumbnails[count::2] = photos.thumbnails[count::2, :, ::-1]
    first, second = number_duplicates(photos, NONE)[1].reshape(2, count)
    assert (first == second).mean() > 0.995
    assert len(set(first)) == count


def test_a_misspelt_column_of_fingerprints_is_refused():
    with pytest.raises(TypeError, match="lables"):
        Fingerprints.of(["digest"], lables=["a"])
