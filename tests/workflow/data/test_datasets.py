import unicodedata

import numpy as np
import pytest
from scipy.io import savemat

from fgvc_layers.workflow.data.datasets import open_dataset
from fgvc_layers.workflow.data.splits import given_splits


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())
    return root


def touch(root, *names):
    return write(root, dict.fromkeys(names, ""))


def listing(root):
    return {
        name: [(s.path.name, s.label) for s in samples] for name, samples in open_dataset(root).splits.items()
    }


@pytest.mark.parametrize(
    ("folder", "kind"),
    [("val", "val"), ("Valid", "val"), ("test", "test"), ("test_set", "test"), ("segTest2017", "test")],
)
def test_split_folders(folder, kind, tmp_path):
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
        kind: [("3.jpg", "Mésange bleue")],
    }


def test_train_can_be_a_class_and_a_run_is_none(tmp_path):
    touch(tmp_path, "bus/1.jpg", "train/2.jpg", "out/run.json", "out/curves.png")
    assert listing(tmp_path) == {"all": [("1.jpg", "bus"), ("2.jpg", "train")]}


def test_a_few_classes_among_many_may_sound_like_splits(tmp_path):
    names = ["bullet train", "bus", "car", "cup", "test tube"]
    assert listing(touch(tmp_path, *(f"{name}/1.jpg" for name in names))) == {
        "all": [("1.jpg", n) for n in names]
    }


def test_an_unlabelled_test_folder_is_reported_and_left_out(tmp_path, caplog):
    assert list(listing(touch(tmp_path, "train/a/1.jpg", "test/2.jpg"))) == ["train"]
    assert "1 photo(s) outside a split with class folders" in caplog.text


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["a/1.jpg", "b/.DS_Store"], "b is empty"),
        (["1.jpg"], "no class folders"),
        (["bus/1.jpg", "train/old/2.jpg"], "split or a class"),
        (["train/a/1.jpg", "val/a/2.jpg", "valid/a/3.jpg"], "two folders for the val split"),
        (["test/a/1.jpg"], "no training photos"),
        (["train/1.jpg", "test/2.jpg"], "train has no class folders, and so no labels.*CSV"),
        (["Training Set/1.jpg", "val/a/2.jpg"], "no labels"),
        (["Crow/1.jpg", "crow /2.jpg"], "'Crow' and 'crow '"),
    ],
)
def test_unusable_folders(files, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        given_splits(open_dataset(touch(tmp_path, *files)))


@pytest.mark.parametrize("run", ["runs/a/run.json", "runs/x/b/.lock", "bus/out/run.json"])
def test_runs_are_skipped_at_any_depth(run, tmp_path):
    curves = [run.replace("run.json", "curves.png")] * run.endswith("json")
    touch(tmp_path, "bus/1.jpg", "car/2.jpg", run, *curves)
    assert listing(tmp_path) == {"all": [("1.jpg", "bus"), ("2.jpg", "car")]}


def test_classes_come_from_the_training_split_in_any_spelling(tmp_path, caplog):
    touch(
        tmp_path,
        "training_set/Fish Crow/1.jpg",
        "val/images/2.jpg",
        "test/fish_crow /3.jpg",
        "test/Wren/4.jpg",
    )
    assert listing(tmp_path) == {"train": [("1.jpg", "Fish Crow")], "test": [("3.jpg", "Fish Crow")]}
    assert "1 photo(s) of the val split in no class" in caplog.text
    assert "1 photo(s) of the test split in no class" in caplog.text


def test_splits_inside_each_class(tmp_path):
    touch(tmp_path, "a/train/1.jpg", "a/test/2.jpg", "b/Train/3.jpg")
    assert listing(tmp_path) == {"train": [("1.jpg", "a"), ("3.jpg", "b")], "test": [("2.jpg", "a")]}


def test_other_files_are_counted_in_one_line(tmp_path, caplog):
    open_dataset(touch(tmp_path, "a/0", "a/1.jpg?w=300", "a/2.jpg", "b/3.jpg", "b/deep/4.cr2", "b/.DS_Store"))
    (message,) = [message for message in caplog.messages if "skipping" in message]
    assert message == f"skipping 3 file(s) without a photo's suffix, such as {tmp_path / 'a' / '0'}"


@pytest.mark.parametrize("link", ["Wren", "a/more"])
def test_a_link_that_leads_nowhere_is_named(link, tmp_path):
    (touch(tmp_path, "a/1.jpg", "b/2.jpg") / link).symlink_to(tmp_path / "unmounted")
    with pytest.raises(FileNotFoundError, match=f"{link} is a link to .*unmounted"):
        open_dataset(tmp_path)


INDEX = {
    "classes.txt": "0 Birds\n7 Ducks, Geese, and Swans\n12 Wren (Adult male)\n3 Birds\n",
    "images.txt": "a-1 0012/my photo.jpg\nb-2 0007/b.jpg\nc-3 0007/c.jpg\n",
    "image_class_labels.txt": "b-2 7\na-1 12\nc-3 7\n",
    "train_test_split.txt": "a-1 1\nb-2 0\nc-3 1\n",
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
        "train": [("my photo.jpg", "Wren (Adult male)"), ("c.jpg", "Ducks, Geese, and Swans")],
        "test": [("b.jpg", "Ducks, Geese, and Swans")],
    }


def test_classes_that_share_a_name_stay_apart(tmp_path):
    splits = listing(write(tmp_path, INDEX | {"image_class_labels.txt": "a-1 0\nb-2 3\nc-3 3"}))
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
        open_dataset(write(tmp_path, INDEX | change))


def test_aircraft(tmp_path):
    files = {
        "variants.txt": "707-320\nDHC-8 300\n",
        "images_variant_trainval.txt": "\ufeff01 DHC-8 300\r\n\r\n",
        "images_variant_test.txt": "02 DHC-8 300\n",
    }
    write(tmp_path / "fgvc-aircraft-2013b" / "data", files)
    expected = {"train": [("01.jpg", "DHC-8 300")], "test": [("02.jpg", "DHC-8 300")]}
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


def test_numbered_classes_are_in_the_order_of_their_values(tmp_path):
    assert open_dataset(touch(tmp_path, *(f"{n}/a.jpg" for n in range(12)))).classes == [*map(str, range(12))]


def test_a_resumed_run_keeps_its_order_and_refuses_new_classes(tmp_path):
    touch(tmp_path, "2/a.jpg", "10/b.jpg")
    assert open_dataset(tmp_path, ["10", "2"]).classes == ["10", "2"]
    with pytest.raises(ValueError, match="began without.*'2'.*--init"):
        open_dataset(tmp_path, ["10", "3"])


def test_merged_subfolders_are_mentioned(tmp_path, caplog):
    touch(tmp_path, "Corvus/corax/1.jpg", "Corvus/corone/2.jpg", "Parus/3.jpg")
    assert open_dataset(tmp_path).classes == ["Corvus", "Parus"]
    assert f"merging 2 subfolder(s) into the class above each, such as {tmp_path}/Corvus/corax" in caplog.text


def beside_two_folders(root, name, header, row):
    """Eight photos in the folders b0 and b1, and a table in which `row` describes each."""
    touch(root, *(f"b{n // 4}/{n}.jpg" for n in range(8)))
    rows = (row.format(n=n, b=n // 4, odd=n % 2, bird=("Crow", "Wren")[n % 2]) for n in range(8))
    return write(root, {name: "\n".join([header, *dict.fromkeys(rows)])})


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("metadata.csv", "file_name,label", "b{b}/{n}.jpg,{bird}"),
        ("Labels.CSV", "Image;Species", "b{b}\\{n}.jpg;{bird}"),
        ("train.tsv", "image_id\ttarget", "{n}\t{odd}"),
        ("b0/metadata.csv", "id,filename,class", "x{n},{n}.jpg,{bird}"),
    ],
)
def test_batch_folders_beside_a_table_of_labels_are_refused(name, header, row, tmp_path):
    with pytest.raises(ValueError, match=f"{name} has labels such as.*named like 'b0'; pass that file"):
        open_dataset(beside_two_folders(tmp_path, name, header, row))


@pytest.mark.parametrize(
    ("header", "row"),
    [
        pytest.param("path,label,probability", "b{b}/{n}.jpg,b{odd},0.9", id="results"),
        pytest.param("path,label", "elsewhere/x{n}.jpg,{bird}", id="results on other photos"),
        pytest.param("file,licence,author", "b{b}/{n}.jpg,CC {odd},{bird}", id="licences"),
        pytest.param("file,category", "b{b}/{n}.jpg,photo", id="one category"),
        pytest.param("file,class_id", "b{b}/{n}.jpg,{b}", id="class ids"),
        pytest.param("id,class_name", "{odd},{bird}", id="class names"),
        pytest.param("", '"{n}', id="no table"),
    ],
)
def test_a_harmless_table_is_ignored(header, row, tmp_path):
    assert open_dataset(beside_two_folders(tmp_path, "notes.csv", header, row)).classes == ["b0", "b1"]
