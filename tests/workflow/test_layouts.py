import shutil
import unicodedata

import numpy as np
import pytest
from scipy.io import savemat

from fgvc_layers.workflow import read_dataset
from fgvc_layers.workflow.splitting import read_training_data
from tests.tiny import COLOURS, write_photos


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())
    return root


def touch(root, *names):
    return write(root, dict.fromkeys(names, ""))


def listing(root):
    return {split: [(s.path.name, s.label) for s in samples] for split, samples in read_dataset(root).items()}


@pytest.mark.parametrize(("folder", "split"), [("val", "val"), ("Valid", "val"), ("test", "test")])
def test_split_folders(folder, split, tmp_path):
    decomposed = unicodedata.normalize("NFD", "Mésange bleue")
    touch(
        tmp_path,
        "train/Mésange bleue/1.jpg",
        "train/鶯/deep/2.jpg",
        f"{folder}/{decomposed}/3.jpg",
        "README.txt",
    )
    assert listing(tmp_path) == {
        "train": [("1.jpg", "Mésange bleue"), ("2.jpg", "鶯")],
        split: [("3.jpg", "Mésange bleue")],
    }


def test_train_can_be_a_class_and_a_run_is_none(tmp_path):
    touch(tmp_path, "bus/1.jpg", "train/2.jpg", "out/run.json", "out/curves.png")
    assert listing(tmp_path) == {"all": [("1.jpg", "bus"), ("2.jpg", "train")]}


def test_an_unlabelled_test_folder_is_reported_and_left_out(tmp_path, caplog):
    assert list(listing(touch(tmp_path, "train/a/1.jpg", "test/2.jpg"))) == ["train"]
    assert "not a split with class folders" in caplog.text


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["a/1.jpg", "b/.DS_Store"], "b is empty"),
        (["1.jpg"], "no class folders"),
        (["bus/1.jpg", "train/old/2.jpg"], "split or a class"),
        (["train/a/1.jpg", "val/a/2.jpg", "valid/a/3.jpg"], "two folders for the val split"),
        (["a/1.jpg", "a/2.jpg"], "two classes or more.*only 'a'"),
        (["test/a/1.jpg"], "no training photos"),
    ],
)
def test_unusable_folders(files, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read_training_data(touch(tmp_path, *files), seed=0)


INDEX = {
    "classes.txt": "0 Birds\n7 Ducks, Geese, and Swans\n12 Wren (Adult male)\n3 Birds\n",
    "images.txt": "a-1 0012/my photo.jpg\nb-2 0007/b.jpg\n",
    "image_class_labels.txt": "b-2 7\na-1 12\n",
    "train_test_split.txt": "a-1 1\nb-2 0\n",
    "images/.keep": "",
}


@pytest.mark.parametrize(
    "resave",
    [
        str,
        lambda t: "\ufeff" + t.replace("\n", "\r\n"),
        lambda t: "\n" + t.replace("\n", " \n\n"),
        str.rstrip,
    ],
)
def test_index_files(resave, tmp_path):
    write(tmp_path, {name: resave(text) for name, text in INDEX.items()})
    assert listing(tmp_path) == {
        "train": [("my photo.jpg", "Wren (Adult male)")],
        "test": [("b.jpg", "Ducks, Geese, and Swans")],
    }


def test_classes_that_share_a_name_stay_apart(tmp_path):
    splits = listing(write(tmp_path, INDEX | {"image_class_labels.txt": "a-1 0\nb-2 3"}))
    assert [samples[0][1] for samples in splits.values()] == ["Birds [0]", "Birds [3]"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train_test_split.txt": "a-1 1"}, "train_test_split.txt has no line for id 'b-2'"),
        ({"images.txt": "a-1 a.jpg"}, "images.txt has no line for id 'b-2'"),
        ({"train_test_split.txt": "a-1 1\nb-2 yes"}, "got 'yes'"),
        ({"image_class_labels.txt": "a-1 7\nb-2"}, "line 2"),
        ({"image_class_labels.txt": "a-1 7\nb-2 7\na-1 12"}, "line 3.*another value"),
    ],
)
def test_broken_index_files(change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read_dataset(write(tmp_path, INDEX | change))


def test_aircraft(tmp_path):
    files = {
        "variants.txt": "707-320\nDHC-8 300\n",
        "images_variant_trainval.txt": "01 DHC-8 300\n",
        "images_variant_test.txt": "02 707-320\n",
    }
    write(tmp_path / "fgvc-aircraft-2013b" / "data", files)
    expected = {"train": [("01.jpg", "DHC-8 300")], "test": [("02.jpg", "707-320")]}
    assert listing(tmp_path) == listing(tmp_path / "fgvc-aircraft-2013b") == expected


def test_cars_with_and_without_test_labels(tmp_path):
    root = touch(tmp_path / "stanford_cars", "devkit/README.txt", "cars_train/1.jpg", "cars_test/3.jpg")
    fields = [("class", "O"), ("fname", "O")]
    savemat(root / "devkit/cars_meta.mat", {"class_names": np.array(["Audi A5", "BMW M3"], dtype=object)})
    savemat(
        root / "devkit/cars_train_annos.mat", {"annotations": np.array([(2, "1.jpg"), (1, "2.jpg")], fields)}
    )
    assert listing(root) == {"train": [("1.jpg", "BMW M3"), ("2.jpg", "Audi A5")]}
    savemat(
        root / "cars_test_annos_withlabels.mat",
        {"annotations": np.array([(1, "3.jpg"), (2, "4.jpg")], fields)},
    )
    assert listing(tmp_path)["test"] == [("3.jpg", "Audi A5"), ("4.jpg", "BMW M3")]


def test_the_hold_out_is_seeded_and_stratified(photos):
    data = read_training_data(photos, seed=0)
    assert sorted(sample.label for sample in data.val) == sorted([*COLOURS] * 2)
    assert len({*data.train, *data.val}) == len(data.train) + len(data.val) == 30
    assert read_training_data(photos, seed=0) == data
    assert read_training_data(photos, seed=1).val != data.val


def test_copies_of_a_photo_stay_on_one_side(photos, tmp_path):
    root = shutil.copytree(photos, tmp_path / "photos")
    for path in list(root.glob("*/*")):
        shutil.copy(path, path.with_stem(f"{path.stem} copy"))
    data = read_training_data(root, seed=0)
    assert len(data.val) == 12
    assert not {s.path.read_bytes() for s in data.train} & {s.path.read_bytes() for s in data.val}


def test_val_is_preferred_to_test_and_a_leak_into_it_is_reported(tmp_path, caplog):
    for split in ("train", "val", "test"):
        write_photos(tmp_path / split, 1)
    assert {sample.path.parents[1].name for sample in read_training_data(tmp_path, seed=0).val} == {"val"}
    assert "3 held-out photo(s) are copies of training photos" in caplog.text
