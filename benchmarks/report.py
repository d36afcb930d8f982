"""Turn pytest-benchmark's results into the tables and the plot of docs/performance.md.

python -m benchmarks.report RESULTS.json...
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.pages import DOCS, table, write_section

FLOORS = ("copy", "steps alone")
GOAL = 2


def read(entries):
    """{table: {row: {form: measurement}}}, with each measurement's seconds a call and their spread."""
    tables = defaultdict(lambda: defaultdict(dict))
    for entry in entries:
        info, stats = entry["extra_info"], entry["stats"]
        timing = {"seconds": stats["median"] / info["calls"], "spread": stats["iqr"] / stats["median"]}
        tables[info["table"]][info["row"]][info["form"]] = info | timing
    return tables


def rivals(forms):
    return {
        form: found for form, found in forms.items() if not form.startswith("ours") and form not in FLOORS
    }


def speedup(forms, key="seconds"):
    """The fastest alternative's time over ours, at our fastest that does the same work."""
    ours = [forms[form][key] for form in ("ours", "ours, compile=True") if key in forms.get(form, {})]
    others = [found[key] for found in rivals(forms).values() if key in found]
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
    ratios = joined(f"**{ratio:.2f}x**" for key in keys if (ratio := speedup(forms, key)))
    peaks = joined(
        f"{forms[f]['peak_bytes'] / 2**20:,.1f}"
        for f in ("ours", "paper")
        if "peak_bytes" in forms.get(f, {})
    )
    compiled = forms.get("ours, compile=True")
    first_call = f"{compiled['first_call']:.0f}" if compiled else "-"
    return [*times, ratios, f"{forms['ours']['spread']:.0%}", peaks, first_call]


def column_order(form):
    return not form.startswith("ours"), form in FLOORS, form != "paper", form


def markdown(tables):
    for name, rows in tables.items():
        columns = sorted({form for forms in rows.values() for form in forms}, key=column_order)
        header = ["input", *columns, "speed-up", "spread", "peak MiB", "first call, s"]
        body = [[row, *cells(forms, columns)] for row, forms in rows.items()]
        filled = [column for column in zip(header, *body, strict=True) if set(column[1:]) != {"-"}]
        header, *body = zip(*filled, strict=True)
        yield f"### {name}\n\n{table(header, body)}"


def plot(tables, title, path):
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    ratios = {name: list(filter(None, map(speedup, rows.values()))) for name, rows in tables.items()}
    for name, values in filter(lambda item: item[1], ratios.items()):
        axes.plot(values, [name] * len(values), "o", color="tab:blue", alpha=0.6)
    axes.axvline(1, color="black", linewidth=1)
    axes.axvline(GOAL, color="grey", linestyle="--", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.invert_yaxis()
    axes.set(title=title, xlabel="speed-up over the fastest alternative, a dot for each row")
    figure.savefig(path, dpi=100)


def main(paths):
    results = [json.loads(Path(path).read_text(encoding="utf-8")) for path in paths]
    machine = results[0]["machine_info"]
    entries = [entry for result in results for entry in result["benchmarks"]]
    # Whole steps come first, then the layers, then their growth.
    tables = read(sorted(entries, key=lambda entry: entry["fullname"].split("::")[0], reverse=True))
    device, description = machine["device"], machine["description"]
    plot(tables, description.split(";")[0], DOCS / f"speedups-{device}.png")
    parts = [f"{description}.", f"![Speed-ups](speedups-{device}.png)", *markdown(tables)]
    write_section("performance.md", device, "\n\n".join(parts))


if __name__ == "__main__":
    main(sys.argv[1:])
