"""A labelled photo, and how the names of classes and splits are matched."""

import re
import unicodedata
from collections.abc import Iterable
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


def in_class_order(names: Iterable[str]) -> list[str]:
    """Sorted with numbers by their value, so that folders 0 to 11 are classes 0 to 11."""
    return sorted(names, key=lambda name: (re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name), name))


def match_classes(labels: set[str], classes: list[str]) -> dict[str, str]:
    """For each of `labels` that is one of `classes`, in any spelling, that class."""
    exact, by_key = set(classes), {spelling_key(name): name for name in classes}
    matches = {label: label if label in exact else by_key.get(spelling_key(label)) for label in labels}
    return {label: name for label, name in matches.items() if name is not None}
