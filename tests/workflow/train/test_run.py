import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
from filelock import FileLock

from fgvc_layers import load, save
from fgvc_layers.workflow import evaluate, predict, train
from fgvc_layers.workflow.train import folder, growing, loop, stages
from tests import tiny
from tests.conftest import HAS_CUDA
from tests.workflow.train.worker import SETTINGS

ROOT = Path(__file__).parents[3]
FINISHED = {"config.json", "run.json", "metrics.jsonl", "curves.png", "suspects.csv"}
FINISHED |= {f"{name}.safetensors" for name in ("model", "unknown", "features", "trained_on")}
exact_on_a_cpu = pytest.mark.skipif(HAS_CUDA, reason="GPU training is not bit-reproducible")


def assert_same_run(first, second):
    assert contents(first).keys() == contents(second).keys() == FINISHED
    for name in ("metrics.jsonl", "config.json", "model.safetensors", "unknown.safetensors", "suspects.csv"):
        assert (first / name).read_bytes() == (second / name).read_bytes(), name


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name[0] != "."}


def lines(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def sabotage(monkeypatch, epoch, action):
    train_epoch = loop.Loop.train_epoch

    def run(self, number):
        if number == epoch:
            action(self)
        return train_epoch(self, number)

    monkeypatch.setattr(loop.Loop, "train_epoch", run)


def test_a_run_learns_and_opens(run):
    metrics = lines(run)
    assert [(row["epoch"], row["frozen_top1"]) for row in metrics] == [(1, 100), (2, 100)]
    assert metrics[-1]["val_top1"] == metrics[-1]["val_mean_per_class"] == 100
    assert load(run).pretrained_cfg["label_names"] == ["blue", "green", "red"]
    assert (run / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert contents(run).keys() == FINISHED


@pytest.mark.parametrize("method", ["transifc", "pmg"])
def test_one_process_trains_in_each_precision_in_turn(method, photos, tmp_path, monkeypatch):
    def watch(running):
        first = next(module for module in running.model.modules() if isinstance(module, torch.nn.Conv2d))
        first.register_forward_hook(lambda _, __, output: seen.add(output.dtype))

    sabotage(monkeypatch, 1, watch)
    settings = {"method": method, "epochs": 1, "max_grad_norm": 1.0, **tiny.settings(method)}
    for precision, dtype in {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}.items():
        seen = set()
        train(photos, tmp_path / precision, precision=precision, **settings)
        assert seen == {dtype}


def test_a_class_missing_from_a_split_shifts_no_label(tmp_path):
    tiny.write_photos(tmp_path / "data" / "train", 8)
    tiny.write_photos(tmp_path / "data" / "val", 3, {"red": tiny.COLOURS["red"]}, seed=1)
    settings = {"method": "transifc", "epochs": 1, **tiny.settings("transifc")}
    assert train(tmp_path / "data", tmp_path / "run", **settings)[-1]["val_top1"] == 100


@exact_on_a_cpu
@pytest.mark.parametrize("method", ["pmg", "transifc"])
def test_a_resumed_run_equals_an_unbroken_one(method, photos, tmp_path, monkeypatch):
    # 24 photos in batches of 23 would leave a last batch of one.
    settings = {"method": method, "epochs": 3, "batch_size": 23, **tiny.settings(method)}
    train(photos, tmp_path / "unbroken", **settings)
    with monkeypatch.context() as patch:
        sabotage(patch, 2, lambda _: signal.default_int_handler(signal.SIGINT, None))
        with pytest.raises(KeyboardInterrupt):
            train(photos, tmp_path / "broken", **settings)
    train(photos, tmp_path / "broken", resume=True, workers=1, **settings)
    assert_same_run(tmp_path / "unbroken", tmp_path / "broken")


@exact_on_a_cpu
@pytest.mark.parametrize("spelled_out", [{}, {"k": "auto", "head_lr": "auto"}])
def test_a_run_resumes_under_the_defaults_that_it_began_with(spelled_out, photos, tmp_path, monkeypatch):
    settings = {"method": "transifc", "epochs": 2, **tiny.settings("transifc"), **spelled_out}
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(sys.modules["fgvc_layers.models.transifc"], "_TOKENS_FOR_EACH_KEPT", 1)
        earlier_release.setattr("fgvc_layers.training.recipes._MAX_HEAD_RATE", 1e-4)
        train(photos, tmp_path / "unbroken", **settings)
        sabotage(earlier_release, 2, lambda _: signal.default_int_handler(signal.SIGINT, None))
        with pytest.raises(KeyboardInterrupt):
            train(photos, tmp_path / "broken", **settings)
    with pytest.raises(ValueError, match="k was"):
        train(photos, tmp_path / "broken", resume=True, **settings | {"k": 2})
    with pytest.raises(ValueError, match="img_size was"):
        train(photos, tmp_path / "broken", resume=True, **settings | {"img_size": 32})
    train(photos, tmp_path / "broken", resume=True, **settings)
    assert_same_run(tmp_path / "unbroken", tmp_path / "broken")


@exact_on_a_cpu
def test_kill_9_between_any_two_writes_loses_nothing(photos, tmp_path):
    def worker(out, fatal_rename):
        command = [
            sys.executable,
            "-m",
            "tests.workflow.train.worker",
            photos,
            tmp_path / out,
            str(fatal_rename),
        ]
        return subprocess.run(command, cwd=ROOT, check=False).returncode

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in the worker: sums depend on it
    try:
        train(photos, tmp_path / "unbroken", **SETTINGS)
        # Killed before the first checkpoint; between the first weights and their config; then in epoch 2.
        assert [worker("killed", rename) for rename in (7, 10, 12)] == [-signal.SIGKILL] * 3
        train(photos, tmp_path / "killed", resume=True, **SETTINGS)
    finally:
        torch.set_num_threads(threads)
    assert_same_run(tmp_path / "unbroken", tmp_path / "killed")


@exact_on_a_cpu
@pytest.mark.parametrize("ending", ["tuned", "fallen back", "frozen"])
def test_the_folder_resumes_from_every_state_that_it_passes_through(ending, tmp_path, monkeypatch):
    data, out, states = tiny.write_photos(tmp_path / "data", 5), tmp_path / "run", []
    settings = {"method": "plain", "epochs": int(ending != "frozen"), **tiny.settings("plain", img_size=32)}
    monkeypatch.setattr(folder, "draw_curves", lambda metrics, kept, path: path.write_text(str(kept)))
    monkeypatch.setattr(stages, "_has_collapsed", lambda line: ending == "fallen back")

    def copying_first(change):
        def run(path, *args, **options):
            if not states or contents(out) != contents(states[-1]):
                states.append(shutil.copytree(out, tmp_path / f"state{len(states)}"))
            return change(path, *args, **options)

        return run

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copying_first(Path.replace))
        patch.setattr(Path, "unlink", copying_first(Path.unlink))
        metrics = train(data, out, **settings)
    assert len(states) >= len(FINISHED)
    for state in states:
        assert train(data, state, resume=True, **settings) == metrics
        assert_same_run(out, state)


def train_in_two_processes(tmp_path, **settings):
    """From `data` into `run`. Returns the weights, which both processes and the folder must agree on."""
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "tests.workflow.train.worker"]
    env = {
        **os.environ,
        "SETTINGS": json.dumps(settings),
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    subprocess.run([*launch, tmp_path / "data", tmp_path / "run"], cwd=ROOT, env=env, check=True, timeout=300)

    first, second = (torch.load(tmp_path / f"run-rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, load(tmp_path / "run").state_dict(), rtol=0, atol=0)
    return first


def test_two_processes_agree_and_count_each_photo_once(tmp_path):
    tiny.write_photos(tmp_path / "data" / "train", 7)
    # One photo under three labels is right exactly once, whatever the model; 3 do not fill two batches of 5.
    for name in tiny.COLOURS:
        tiny.write_photos(tmp_path / "data" / "val", 1, {name: (99, 99, 99)})
    first = train_in_two_processes(tmp_path)
    # Two batches for the statistics; then each process took half of the photos, in 2 epochs of 2 x 4 updates.
    assert first["backbone.net.bn1.num_batches_tracked"] == 2 + 16
    assert [line["val_top1"] for line in lines(tmp_path / "run")] == pytest.approx([100 / 3] * 2)


@exact_on_a_cpu
def test_gradient_checkpointing_changes_no_weight_or_statistic(photos, tmp_path):
    for on in (False, True):
        train(photos, tmp_path / str(on), grad_checkpointing=on, **SETTINGS)
    torch.testing.assert_close(*(load(tmp_path / str(on)).state_dict() for on in (False, True)))


def test_a_non_finite_loss_leaves_the_last_good_checkpoint(photos, tmp_path, monkeypatch):
    good = {}

    def ruin(self):
        good.update(contents(tmp_path))
        next(self.model.parameters()).data.fill_(torch.nan)

    sabotage(monkeypatch, 2, ruin)
    with pytest.raises(FloatingPointError, match="epoch 2.*non-finite.*is kept"):
        train(photos, tmp_path, **SETTINGS)
    assert contents(tmp_path) == good
    assert evaluate(tmp_path, photos).photos == 6


def test_nothing_is_overwritten_and_differences_are_named(photos, tmp_path):
    data, out = shutil.copytree(photos, tmp_path / "data"), tmp_path / "run"
    train(data, out, **SETTINGS)
    before = contents(out)
    with pytest.raises(FileExistsError, match="already holds a run"):
        train(data, out, **SETTINGS)
    with pytest.raises(FileExistsError, match="not empty"):
        train(data, data, resume=True, **SETTINGS)
    with FileLock(out / ".lock"), pytest.raises(FileExistsError, match="another process"):
        train(data, out, resume=True, **SETTINGS)
    with pytest.raises(ValueError, match="epochs was 2, now 3; seed was 0, now 1"):
        train(data, out, resume=True, seed=1, **SETTINGS | {"epochs": 3})
    (data / "red").rename(data / "rouge")
    with pytest.raises(ValueError, match="began without.*'rouge'"):
        train(data, out, resume=True, **SETTINGS)
    (data / "rouge").rename(data / "red")
    (data / "red" / "0.png").unlink()
    with pytest.raises(ValueError, match="photos or labels differ"):
        train(data, out, resume=True, **SETTINGS)
    assert contents(out) == before


def test_resuming_a_finished_run_changes_nothing(run, photos, tmp_path):
    out, model = (
        shutil.copytree(run, tmp_path / "run"),
        tiny.build("transifc", num_classes=3, k=2, drop_path_rate=0.0),
    )
    assert train(photos, out, resume=True) == train(photos, out, resume=True, model=model) == lines(run)
    assert contents(out) == contents(run)
    assert predict(model, photos / "red", precision="no") == predict(run, photos / "red", precision="no")


def test_a_run_whose_checkpoint_was_deleted_is_not_taken_for_finished(photos, tmp_path, monkeypatch):
    sabotage(monkeypatch, 2, lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(photos, tmp_path, **SETTINGS)
    (tmp_path / "checkpoint.safetensors").unlink()
    with pytest.raises(FileExistsError, match="no checkpoint.*try --init"):
        train(photos, tmp_path, resume=True)


def test_a_run_ends_by_saying_what_was_saved_and_what_comes_next(photos, tmp_path, caplog):
    caplog.set_level("INFO", "fgvc_layers")
    for resume in (False, True):
        train(photos, out := tmp_path / "my run", resume=resume, **SETTINGS | {"epochs": 0})
        saved, following = caplog.messages[-2:]
        assert saved.startswith(f"saved epoch 0 in {out}: held-out top-1 100.0% (95% interval 61 to 100)")
        assert saved.endswith("on 6 photos in 6 group(s)")
        assert following == f"next: fgvc-layers predict '{out}' PHOTO_OR_FOLDER"
    assert "3 classes: blue, green, red" in caplog.messages


def test_numbered_classes_are_in_their_numbers_order_unless_the_run_began_otherwise(tmp_path, monkeypatch):
    colours = dict(zip(("10", "2", "1"), tiny.COLOURS.values(), strict=True))
    data, settings = tiny.write_photos(tmp_path / "data", 4, colours), SETTINGS | {"epochs": 1}
    train(data, tmp_path / "new", **settings | {"epochs": 0})
    assert load(tmp_path / "new").pretrained_cfg["label_names"] == ["1", "2", "10"]
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(growing, "in_class_order", sorted)
        sabotage(earlier_release, 1, lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(data, tmp_path / "old", **settings)
    assert train(data, tmp_path / "old", resume=True)[-1]["val_top1"] == 100
    assert load(tmp_path / "old").pretrained_cfg["label_names"] == ["1", "10", "2"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")
def test_workers_start_once_and_need_no_main_guard(photos, tmp_path):
    script = f"""
import os
from fgvc_layers.workflow import train
os.register_at_fork(after_in_parent=lambda: print("fork", flush=True))
print("start", flush=True)
train({str(photos)!r}, "run", workers=2, **{SETTINGS | {"epochs": 3}})
"""
    (tmp_path / "script.py").write_text(script)
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    printed = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, env=env, timeout=300)
    # A pool each for the first features, training, all the validations, and the last features.
    assert printed.split() == [b"start", *[b"fork"] * 8]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch_size": 1}, "batch of 2 or more, got 1"),
        ({"k": 3}, "pmg has no setting 'k'"),
        ({"in_chans": 4}, "in_chans"),
        ({"workers": -1}, "workers"),
        ({"grids": [2, 2]}, "a grid for each of the 3"),
        (
            {"backbone": "vgg11_bn", "backbone_args": {"mlp_ratio": 0.01}, "grad_checkpointing": True},
            "leave it",
        ),
    ],
)
def test_bad_settings_leave_no_folder(change, message, photos, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(photos, tmp_path / "run", **SETTINGS | change)
    assert not (tmp_path / "run").exists()


@exact_on_a_cpu
@pytest.mark.parametrize("source", ["init", "backbone"])
@pytest.mark.parametrize("lacking", [None, "config.json", "preprocessing"])
def test_a_resumed_run_keeps_its_preprocessing(source, lacking, photos, tmp_path, monkeypatch):
    """Earlier releases did not record it, and a run that is killed early has no config yet."""
    unusual = {"mean": (0.1, 0.2, 0.3), "std": (0.9, 0.8, 0.7), "interpolation": "nearest"}
    start = tiny.build("plain") if source == "init" else timm.create_model("test_resnet")
    start.pretrained_cfg.update(unusual)
    if source == "init":
        save(start, tmp_path / "start")
        settings = {"init": tmp_path / "start", "epochs": 2}
    else:
        timm.models.save_for_hf(start, tmp_path / "start", safe_serialization=True)
        settings = {"method": "plain", "backbone": f"local-dir:{tmp_path}/start", "img_size": 32, "epochs": 2}
    train(photos, tmp_path / "unbroken", **settings)
    with monkeypatch.context() as patch:
        sabotage(patch, 2, lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(photos, broken := tmp_path / "broken", **settings)
    if lacking == "config.json":
        (broken / lacking).unlink()
    elif lacking:
        record = json.loads((broken / "run.json").read_text())
        record["settings"].pop(lacking, None)
        (broken / "run.json").write_text(json.dumps(record))
    train(photos, broken, resume=True)
    assert unusual.items() <= load(broken).pretrained_cfg.items()
    torch.testing.assert_close(load(broken).state_dict(), load(tmp_path / "unbroken").state_dict())


def test_resuming_an_earlier_releases_run_names_its_damaged_config(photos, tmp_path):
    train(photos, run := tmp_path / "run", model=tiny.build("plain"), epochs=0)
    record = json.loads((run / "run.json").read_text())
    del record["settings"]["preprocessing"]
    (run / "run.json").write_text(json.dumps(record))
    (run / "config.json").write_text("{")
    with pytest.raises(ValueError, match="config.json is damaged"):
        train(photos, run, resume=True)
