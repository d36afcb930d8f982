import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from fgvc_layers import load
from fgvc_layers.workflow import evaluate, train
from fgvc_layers.workflow.train import loop
from tests import tiny
from tests.conftest import HAS_CUDA
from tests.workflow.train.worker import SETTINGS

ROOT = Path(__file__).parents[3]
exact_on_a_cpu = pytest.mark.skipif(HAS_CUDA, reason="GPU training is not bit-reproducible")


def assert_same_run(first, second):
    for name in ("metrics.jsonl", "config.json", "model.safetensors"):
        assert (first / name).read_bytes() == (second / name).read_bytes(), name


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name[0] != "."}


def sabotage(monkeypatch, epoch, action):
    run_epoch = loop.Loop.run_epoch

    def run(self):
        if len(self.metrics) + 1 == epoch:
            action(self)
        return run_epoch(self)

    monkeypatch.setattr(loop.Loop, "run_epoch", run)


def test_a_run_learns_and_opens(run):
    metrics = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [row["epoch"] for row in metrics] == [1, 2]
    assert metrics[-1]["val_top1"] == metrics[-1]["val_mean_per_class"] == 100
    assert load(run).pretrained_cfg["label_names"] == ["blue", "green", "red"]
    assert (run / "curves.png").read_bytes().startswith(b"\x89PNG")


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
        earlier_release.setattr("fgvc_layers.training.recipes._HIGHEST_HEAD_RATE", 1e-4)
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
        assert [worker("killed", rename) for rename in (4, 6, 11)] == [-signal.SIGKILL] * 3
        train(photos, tmp_path / "killed", resume=True, **SETTINGS)
    finally:
        torch.set_num_threads(threads)
    assert_same_run(tmp_path / "unbroken", tmp_path / "killed")


def test_two_processes_agree_and_count_each_photo_once(tmp_path):
    tiny.write_photos(tmp_path / "data" / "train", 7)
    # One photo under three labels is right exactly once, whatever the model; 3 do not fill two batches of 5.
    for name in tiny.COLOURS:
        tiny.write_photos(tmp_path / "data" / "val", 1, {name: (99, 99, 99)})
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "tests.workflow.train.worker"]
    env = {
        **os.environ,
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    subprocess.run([*launch, tmp_path / "data", tmp_path / "run"], cwd=ROOT, env=env, check=True, timeout=300)

    first, second = (torch.load(tmp_path / f"run-rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, load(tmp_path / "run").state_dict(), rtol=0, atol=0)
    # Each process took half of the photos, 2 batches: once for the statistics, then in 2 epochs of 4 updates.
    assert first["backbone.net.bn1.num_batches_tracked"] == 2 + 16
    metrics = (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["val_top1"] for line in metrics] == pytest.approx([100 / 3] * 2)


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
    with pytest.raises(FloatingPointError, match="non-finite.*epoch 2.*is kept"):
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
    with pytest.raises(ValueError, match="photos or their labels differ"):
        train(data, out, resume=True, **SETTINGS)
    assert contents(out) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch_size": 1}, "batch of 2 or more, got 1"),
        ({"k": 3}, "pmg has no setting 'k'"),
        ({"in_chans": 4}, "in_chans"),
    ],
)
def test_bad_settings_leave_no_folder(change, message, photos, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(photos, tmp_path / "run", **SETTINGS | change)
    assert not (tmp_path / "run").exists()
