"""Writing generated tables into the docs."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def table(header, rows):
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def write_section(page, name, text):
    """Replace what stands between `<!-- name -->` and `<!-- /name -->`."""
    opening, closing, path = f"<!-- {name} -->", f"<!-- /{name} -->", DOCS / page
    written, count = re.subn(
        f"{opening}.*{closing}",
        lambda _: f"{opening}\n{text}\n{closing}",
        path.read_text(encoding="utf-8"),
        flags=re.S,
    )
    if count != 1:
        raise ValueError(f"{path} has no section {opening}")
    path.write_text(written, encoding="utf-8")
