"""A training process for tests to kill or to run under torchrun: DATA OUT [the rename to die at].

The variable SETTINGS, in JSON, replaces its settings.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch

from fgvc_layers.workflow import train
from fgvc_layers.workflow.train import loop
from tests import tiny

SETTINGS = {"method": "pmg", "schedule": "rotate", "epochs": 2, "batch_size": 5, **tiny.settings("pmg")}


def die_at_rename(number):
    renames, rename = [], Path.replace

    def replace(self, target):
        renames.append(target)
        if len(renames) == number:
            os.kill(os.getpid(), signal.SIGKILL)
        return rename(self, target)

    Path.replace = replace


def keep_the_model(kept):
    train_epoch = loop.Loop.train_epoch

    def train_and_keep(self, epoch):
        loss = train_epoch(self, epoch)
        kept.append(self.model)
        return loss

    loop.Loop.train_epoch = train_and_keep


if __name__ == "__main__":
    data, out, *fatal_rename = sys.argv[1:]
    keep_the_model(models := [])
    if fatal_rename:
        torch.set_num_threads(1)
        die_at_rename(int(fatal_rename[0]))
    usual = SETTINGS | ({} if fatal_rename else {"schedule": "paper"})
    train(data, out, resume=True, **json.loads(os.environ.get("SETTINGS", "{}")) or usual)
    torch.save(models[-1].state_dict(), f"{out}-rank{os.environ['RANK']}.pt")
