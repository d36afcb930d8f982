"""Progress: a bar on a terminal, and a line now and then in a log."""

import logging
import os
import sys
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 15


def _log_line(text: str) -> None:
    if line := text.strip():
        logging.getLogger(__name__).info(line)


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
