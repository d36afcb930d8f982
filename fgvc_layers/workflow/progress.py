"""Progress: a bar on a terminal, and a line now and then in a log."""

import logging
import sys
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 15


def _log_line(text: str) -> None:
    if line := text.strip():
        logging.getLogger(__name__).info(line)


def progress(items: Iterable, label: str, show: bool = True, total: int | None = None) -> tqdm:
    as_lines: dict[str, Any] = {
        "file": SimpleNamespace(write=_log_line),
        "delay": _SECONDS_BETWEEN_LINES,
        "mininterval": _SECONDS_BETWEEN_LINES,
        "bar_format": "{desc}: {percentage:.0f}%, {remaining} left{postfix}",
    }
    options = {} if sys.stderr.isatty() else as_lines
    return tqdm(items, desc=label, total=total, leave=False, disable=not show, miniters=1, **options)
