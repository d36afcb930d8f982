"""Telling the user what is going on: the log, and progress as a bar on a terminal or as lines in that log."""

import logging
import os
import sys
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from tqdm import tqdm

log = logging.getLogger("fgvc_layers")
_SECONDS_BETWEEN_LINES = 15


def _log_line(text: str) -> None:
    if line := text.strip():
        log.info(line)


def progress(items: Iterable, label: str, total: int | None = None) -> tqdm:
    as_lines: dict[str, Any] = {
        "file": SimpleNamespace(write=_log_line),
        "delay": _SECONDS_BETWEEN_LINES,
        "mininterval": _SECONDS_BETWEEN_LINES,
        "bar_format": "{desc}: {percentage:.0f}%, {remaining} left{postfix}",
    }
    options = {} if sys.stderr.isatty() else as_lines
    is_main = os.environ.get("RANK", "0") == "0"  # among several processes
    return tqdm(items, desc=label, total=total, leave=False, disable=not is_main, miniters=1, **options)
