"""A labelled photo, and how the names of classes and splits are matched."""

import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

_SPLIT_WORD = re.compile(r"(train|val|test)(?:ing|id|idate|idation)?(?:sets?|data|dataset|images)?")


class Sample(NamedTuple):
    """A photo and the name of its class. Names, unlike numbers, mean the same in every split."""

    path: Path
    label: str
    group: str = ""


Splits = dict[str, list[Sample]]


def split_named_by(name: str) -> str | None:
    """The split, "train", "val" or "test", in a name such as `Valid`, `training_set` or `carsTest2017`."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    found = {match[1] for word in words if (match := _SPLIT_WORD.fullmatch(word))}
    return found.pop() if len(found) == 1 else None


def spelling_key(name: str) -> str:
    """Equal for names that differ only in letter case, spacing, invisible codes or an accent's encoding."""
    words = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split()
    return "".join(filter(str.isprintable, " ".join(words)))


def match_classes(labels: set[str], classes: list[str]) -> dict[str, str]:
    """For each of `labels` that is one of `classes`, in any spelling, that class."""
    exact, by_key = set(classes), {spelling_key(name): name for name in classes}
    matches = {label: label if label in exact else by_key.get(spelling_key(label)) for label in labels}
    return {label: name for label, name in matches.items() if name is not None}
