"""Writing a command's result, whole, and over no file unless asked to."""

import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from fgvc_layers.layers.checks import check_choice
from fgvc_layers.models.saving import replacing
from fgvc_layers.workflow.data.files import StrPath


def check_output(out: StrPath | None, overwrite: bool, *suffixes: str) -> None:
    """Refuse a bad destination before the work starts."""
    if out is not None and suffixes:
        check_choice(f"the suffix of {out}", Path(out).suffix.lower(), suffixes)
    if out is not None and (Path(out).is_dir() or (Path(out).exists() and not overwrite)):
        advice = "name a file, not a folder" if Path(out).is_dir() else "rename it, or pass --overwrite"
        raise FileExistsError(f"that would overwrite {out}; {advice}")


@contextmanager
def writing(out: StrPath, overwrite: bool) -> Iterator[Path]:
    """Yield a path to write, which becomes `out` once it is whole."""
    Path(out).parent.mkdir(parents=True, exist_ok=True)
    with replacing(Path(out)) as partial:
        yield partial
        check_output(out, overwrite)  # another command may have written it meanwhile


def unused_path(first: str) -> Path:
    """`first`, or else the same name with the lowest number that is free."""
    paths = (Path(f"{first.removesuffix('-1')}-{number}" if number > 1 else first) for number in count(1))
    return next(path for path in paths if not path.exists())


def printable(text: str) -> str:
    """Spell out what, in a file's or class's name, would act as terminal codes or break a document."""
    is_code = [unicodedata.category(c) in ("Cc", "Cs") or c in "\ufffe\uffff" for c in text]
    return "".join(ascii(c)[1:-1] if code else c for c, code in zip(text, is_code, strict=True))
