"""The generated tables of docs/accuracy.md."""

from statistics import mean, stdev

from benchmarks.pages import table, write_section


def write_table(name, found, photos):
    """`found` pairs each row with its finished trials."""
    if not found:
        return
    columns = {
        "top-1": _top1,
        "seeds": lambda trials: str(len(trials)),
        "seconds": lambda trials: f"{min(trial['seconds'] for trial in trials):.1f}",
        "in box / by chance": lambda trials: _means(trials, "in_box", "in_box_by_chance", digits=0),
        "logits / probs / concat": lambda trials: _means(trials, "top1 logits", "top1 probs", "top1 concat"),
    }
    if name != "pmg":
        del columns["logits / probs / concat"]
    if name in ("tuning", "frozen"):
        del columns["seconds"]
    cells = {title: [cell(trials) for _, trials in found] for title, cell in columns.items()}
    cells = {"model": [row.label for row, _ in found]} | {t: c for t, c in cells.items() if any(c)}
    machines = sorted({trial["machine"] for _, trials in found for trial in trials})
    epochs = sorted({row.resolve().recipe.epochs for row, _ in found})
    length = f"{epochs[0]} to {epochs[-1]}" if len(epochs) > 1 else epochs[0]
    caption = (
        f"{len(photos.classes)} classes, {len(photos.train):,} photos to train on and {len(photos.val):,} to "
        f"score, {length} epochs in {' and '.join(machines)}."
    )
    text = table(list(cells), zip(*cells.values(), strict=True))
    write_section("accuracy.md", name, f"{text}\n\n{caption}")


def _top1(trials):
    values = [trial["top1"] for trial in trials]
    return f"{mean(values):.1f}" + (f" ± {stdev(values):.1f}" if len(values) > 1 else "")


def _means(trials, *keys, digits=1):
    return " / ".join(
        f"{mean(trial[key] for trial in trials):.{digits}f}" for key in keys if key in trials[0]
    )
