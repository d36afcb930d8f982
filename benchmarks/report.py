"""The speed pages. Each is rewritten whenever a row arrives, so a run cut short still leaves its table."""

from collections import defaultdict

from benchmarks.cases import describe_machine
from benchmarks.pages import RESULTS, append_trial, read_trials, table, write_page

FLOORS = ("copy", "steps alone")
ROWS = RESULTS.parents[1] / ".benchmarks"


def rivals(forms):
    return {
        form: found for form, found in forms.items() if not form.startswith("ours") and form not in FLOORS
    }


def speedup(forms, key, compiled):
    """The fastest alternative's time over ours: among eager forms, compiled ones, or for None all."""
    if compiled is None and not any("compile" in form for form in forms):
        return None
    ours, others = (
        [found[key] for form, found in side.items() if key in found and compiled in (None, "compile" in form)]
        for side in (
            {form: forms[form] for form in ("ours", "ours, compile=True") if form in forms},
            rivals(forms),
        )
    )
    return min(others) / min(ours) if ours and others else None


def milliseconds(seconds):
    return f"{1000 * seconds:,.0f}" if seconds >= 0.1 else f"{1000 * seconds:.3g}"


def cells(forms, columns):
    def joined(values):
        return " / ".join(values) or "-"

    keys = ("seconds", "device_seconds")
    times = [
        joined(milliseconds(forms[form][key]) for key in keys if key in forms.get(form, {}))
        for form in columns
    ]
    ratios = [
        joined(f"**{ratio:.2f}x**" for key in keys if (ratio := speedup(forms, key, compiled)))
        for compiled in (False, True, None)
    ]
    peaks = joined(
        f"{forms[f]['peak_bytes'] / 2**20:,.1f}"
        for f in ("ours", "paper")
        if "peak_bytes" in forms.get(f, {})
    )
    spread = f"{forms['ours']['spread']:.0%}" if "spread" in forms["ours"] else "-"
    return [*times, *ratios, spread, peaks]


def column_order(form):
    return not form.startswith("ours"), form in FLOORS, form != "paper", form


def markdown(tables):
    for name, rows in tables.items():
        columns = sorted({form for forms in rows.values() for form in forms}, key=column_order)
        header = ["input", *columns, "vs eager", "vs compiled", "vs all", "spread", "peak MiB"]
        body = [[row, *cells(forms, columns)] for row, forms in rows.items()]
        filled = [column for column in zip(header, *body, strict=True) if set(column[1:]) != {"-"}]
        header, *body = zip(*filled, strict=True)
        yield f"## {name}\n\n{table(header, body)}"


def add_row(page, table_name, row, forms):
    """`forms` holds each form's measurements. A row that is timed again replaces the earlier one."""
    append_trial(ROWS / f"{page}.jsonl", {"table": table_name, "row": row, "forms": forms})
    tables = defaultdict(dict)
    for entry in read_trials(ROWS / f"{page}.jsonl"):
        tables[entry["table"]][entry["row"]] = entry["forms"]
    note = f"{describe_machine('kornia')}. Milliseconds; docs/performance.md has the method."
    write_page(f"{page}.md", "# Speed", note, *markdown(tables))
