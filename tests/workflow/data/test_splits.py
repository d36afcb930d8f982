import shutil

import numpy as np
import pytest
from PIL import ImageEnhance, ImageOps

from fgvc_layers.workflow.data.fingerprints import Fingerprints
from fgvc_layers.workflow.data.twins import number_groups
from tests.tiny import COLOURS, scene, split, write, write_photos

TWINS = {
    "copy": lambda picture: [("png", picture)] * 2,
    "re-save": lambda picture: [("png", picture), ("jpg", picture.resize((72, 54)))],
    "mirror": lambda picture: [("png", picture), ("png", ImageOps.mirror(picture))],
    # The first frame and the last are unlike each other.
    "burst": lambda picture: [
        ("jpg", ImageEnhance.Brightness(picture.crop((2 * n, 0, 76 + 2 * n, 72))).enhance(1 + n / 50))
        for n in range(10)
    ],
}


def test_the_hold_out_is_seeded_and_stratified(photos):
    data = split(photos)
    assert sorted(sample.label for sample in data.val) == sorted([*COLOURS] * 2)
    assert len({*data.train, *data.val}) == len(data.train) + len(data.val) == 30
    assert split(photos).val == data.val != split(photos, seed=1).val


@pytest.mark.parametrize("kind", TWINS)
def test_twins_stay_on_one_side(kind, tmp_path):
    for number in range(20):
        for frame, (suffix, picture) in enumerate(TWINS[kind](scene(number))):
            write(picture, tmp_path / str(number % 2) / f"{frame}-{number}.{suffix}")
    data = split(tmp_path)
    train, val = ({sample.path.stem.split("-")[1] for sample in side} for side in (data.train, data.val))
    assert (len(train), len(val)) == (16, 4)


def test_a_named_group_stays_on_one_side_across_classes(tmp_path):
    rows = [
        f"{write(scene(n), tmp_path / f'{n}.png').name},c{n % 3},{'Site' if n % 2 else 'site '} {n // 6}"
        for n in range(60)
    ]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,group", *rows]))
    data = split(tmp_path / "labels.csv")
    assert [len({sample.group for sample in side}) for side in (data.train, data.val)] == [8, 2]


def test_classes_that_cannot_be_validated_are_named_and_trained_on_whole(tmp_path, caplog):
    for n in range(10):
        write(scene(n), tmp_path / "common" / f"{n}.png")
        write(scene(50, (96 + n, 72)), tmp_path / "one burst" / f"{n}.png")
        write(scene(60 + n % 2), tmp_path / "rare" / f"{n % 2}.png")
    assert [sample.label for sample in split(tmp_path).val] == ["common"] * 2
    assert "2 class(es) cannot be validated" in caplog.text
    assert "'one burst' (10), 'rare' (2)" in caplog.text


def test_given_splits_stand_and_their_twins_are_counted(tmp_path, caplog):
    write_photos(tmp_path / "train", 2)
    for name in ("val", "test"):
        shutil.copytree(tmp_path / "train", tmp_path / name)
    write(scene(0), tmp_path / "val" / "red" / "fresh.png")
    assert [sample.path.parents[1].name for sample in split(tmp_path).val] == ["val"] * 7
    assert "6 of the 7 validation photos are copies" in caplog.text


def test_twins_are_found_in_a_large_class_as_by_comparing_all_pairs():
    rng, count = np.random.default_rng(0), 3000
    originals = np.stack([np.array(scene(seed, (12, 12)), float) for seed in range(count)])
    twins = (originals + rng.normal(0, 11, originals.shape)).clip(0, 255)
    twins[::2] = twins[::2, :, ::-1]
    thumbnails = np.concatenate([originals, twins]).astype(np.uint8)
    groups = number_groups(Fingerprints(list(map(str, range(2 * count))), thumbnails, ["a"] * 2 * count))

    units = thumbnails - thumbnails.mean((1, 2), keepdims=True)
    units /= np.sqrt((units**2).sum((1, 2, 3), keepdims=True))
    cosines = np.maximum(
        *((units[:count] * other).sum((1, 2, 3)) for other in (units[count:], units[count:, :, ::-1]))
    )
    assert 0.96 < np.median(cosines) < 0.975
    assert ((groups[:count] == groups[count:]) == (cosines > 0.95)).mean() > 0.998
    assert len(set(groups[:count])) == count
