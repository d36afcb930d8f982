"""Writing generated tables."""

from pathlib import Path

RESULTS = Path(__file__).parent / "results"


def table(header, rows):
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def write_page(name, *parts):
    (RESULTS / name).write_text("\n\n".join(parts) + "\n", encoding="utf-8")
