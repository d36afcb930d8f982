"""The `fgvc-layers` command: arguments in, messages out."""

import json
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import torch

from fgvc_layers.models import METHODS

_NEEDS_EXTRA = "error: the command line needs {}; install fgvc_layers with its [train] extra"

try:
    from PIL.Image import DecompressionBombWarning
    from typer import Abort, Argument, Option, Typer, TyperException

    from fgvc_layers import workflow
    from fgvc_layers.workflow.outputs import printable
    from fgvc_layers.workflow.progress import log
    from fgvc_layers.workflow.scores import with_interval
    from fgvc_layers.workflow.train.settings import recipe_owners
except ModuleNotFoundError as error:
    sys.exit(_NEEDS_EXTRA.format(error.name))

app = Typer(
    help="Train, run, explain and export fine-grained classifiers.",
    epilog="Add --traceback to any command to see where an error came from.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

Data = Annotated[Path, Argument(help="Class folders, a CSV, or a published set such as CUB-200-2011.")]
Model = Annotated[Path, Argument(metavar="DIR", help="A run or a saved model.")]
PhotoList = Annotated[list[Path], Argument(help="Photos, or folders of them.")]
BatchSize = Annotated[int | None, Option(help="Photos at a time. [default: by device]")]
Precision = Annotated[str, Option(help="bf16, fp16 or no; auto suits the hardware.")]
Compile = Annotated[bool, Option("--compile", help="Compile the model's blocks, and use CUDA graphs.")]
Json = Annotated[bool, Option("--json", help="Print JSON, an object a line.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output file if it exists.")]
Columns = Annotated[str, Option(help="A table's own headers, as path=file_name,label=species,group=site.")]
_SET_HELP = "A recipe field or factory argument, such as k=20. Repeatable."
Settings = Annotated[list[str] | None, Option("--set", metavar="NAME=VALUE", help=_SET_HELP)]
Csv = Annotated[Path | None, Option(help="Write a row for each photo into this file.")]


def main() -> None:
    """Run the command line. Bad input gets one line on stderr and a non-zero exit."""
    handler = logging.StreamHandler()
    handler.format = lambda record: printable(record.getMessage())  # type: ignore[method-assign]
    log.setLevel(logging.INFO)
    log.handlers, log.propagate = [handler], False
    # Pillow warns at half its pixel limit, which a phone's photo can reach. The limit itself stays.
    warnings.simplefilter("ignore", DecompressionBombWarning)
    try:
        sys.exit(app([arg for arg in sys.argv[1:] if arg != "--traceback"], standalone_mode=False))
    except Abort:
        sys.exit(130)
    except torch.OutOfMemoryError:
        sys.exit("error: the GPU ran out of memory; lower --batch-size, or train with --grad-checkpointing")
    except ModuleNotFoundError as error:  # drawing and exporting import theirs when they start
        sys.exit(_NEEDS_EXTRA.format(error.name))
    except TyperException as error:
        sys.exit(printable(f"error: {error.format_message()} (see --help)"))
    except (ValueError, TypeError, OSError, FloatingPointError) as error:
        if "--traceback" in sys.argv:
            raise
        sys.exit(printable("error: " + " ".join(line.strip() for line in str(error).split("\n"))))


@app.command()
def demo(out: Annotated[Path | None, Option(help="[default: a new fgvc-demo folder]")] = None) -> None:
    """Train on drawn birds that differ in one small part, and explain the result."""
    folder, top1 = workflow.demo(out)
    metrics = json.loads((folder / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    _say(f"held-out accuracy: {with_interval(top1, *metrics['val_top1_interval'])}")
    _say(f"what the model looked at: {folder / 'explanation.png'}")


@app.command()
def train(
    data: Data,
    out: Annotated[Path | None, Option(help="A folder for the run. [default: a new one under runs]")] = None,
    method: Annotated[str | None, Option(help=f"{', '.join(METHODS)}. [default: the recipe's]")] = None,
    backbone: Annotated[str | None, Option(help="A timm model name. [default: the recipe's]")] = None,
    img_size: Annotated[int | None, Option(help="In pixels. [default: the recipe's]")] = None,
    init: Annotated[Path | None, Option(metavar="RUN", help="Start from this saved model.")] = None,
    forget: Annotated[bool, Option("--forget", help="Drop RUN's classes that the data lack.")] = False,
    columns: Columns = "",
    recipe: Annotated[str, Option(help=f"{', '.join(['default', *recipe_owners()])}.")] = "default",
    epochs: Annotated[int | None, Option(help="0 stops at the frozen fit. [default: the recipe's]")] = None,
    batch_size: Annotated[int | None, Option(help="For each device. [default: the recipe's]")] = None,
    seed: Annotated[int, Option(help="Decides the new weights, the order, the crops and any hold-out.")] = 0,
    resume: Annotated[bool, Option("--resume", help="Go on with the run in --out.")] = False,
    compile: Compile = False,
    precision: Precision = "auto",
    grad_checkpointing: Annotated[bool, Option("--grad-checkpointing", help="Saves memory.")] = False,
    workers: Annotated[int | None, Option(help="Processes that decode photos. [default: by device]")] = None,
    settings: Settings = None,
) -> None:
    """Train a model on a folder of photos, or on a CSV of them."""
    options = {name: value for name, value in locals().items() if value is not None}
    options |= dict(map(_parse_setting, options.pop("settings", [])), columns=_parse_columns(columns))
    workflow.train(**options)


@app.command()
def predict(
    model: Model,
    photos: PhotoList,
    top_k: Annotated[int, Option(help="How many classes to list.")] = 5,
    batch_size: BatchSize = None,
    compile: Compile = False,
    precision: Precision = "auto",
    as_json: Json = False,
    csv: Csv = None,
    overwrite: Overwrite = False,
) -> None:
    """Name what each photo shows."""
    options = {name: value for name, value in locals().items() if name != "as_json"}
    with _naming_skipped() as on_skip:
        for result in workflow.predict_each(**options, on_skip=on_skip):
            if as_json:
                top = [{"label": label, "probability": probability} for label, probability in result.top]
                print(json.dumps({"path": str(result.path), **top[0], "unknown": result.unknown, "top": top}))
            elif not csv:
                _say(f"{result.path}{': unknown, unlike every class' if result.unknown else ''}")
                for label, probability in result.top:
                    _say(f"  {probability:6.1%}  {label}")
        if csv and not as_json:
            _say(f"wrote {csv}")


@app.command()
def evaluate(
    model: Model,
    data: Data,
    split: Annotated[str, Option(help="train, val, test or all; auto takes photos not trained on.")] = "auto",
    batch_size: BatchSize = None,
    compile: Compile = False,
    precision: Precision = "auto",
    as_json: Json = False,
    csv: Csv = None,
    overwrite: Overwrite = False,
    columns: Columns = "",
) -> None:
    """Measure accuracy on labelled photos."""
    options = {name: value for name, value in locals().items() if name != "as_json"}
    options["columns"] = _parse_columns(columns)
    result = workflow.evaluate(**options)
    if as_json:
        print(json.dumps(asdict(result)))
        return
    _say(f"{result.photos} photos ({result.split}) in {result.groups} groups")
    titles = {"top1": "top-1", "top5": "top-5", "mean_per_class": "mean per class"}
    for key, interval in result.intervals.items():
        value = (result.heads | vars(result))[key]
        _say(f"{titles.get(key, f'{key} head'):<17} {with_interval(value, *interval)}")
    _say(f"mean precision {result.precision:.1f}%, mean F1 {result.f1:.1f}%")
    _say("photos  recall   interval  precision      F1  class, the worst first")
    for name, row in sorted(result.classes.items(), key=lambda item: item[1]["recall"]):
        figures = "{photos:6}{recall:7.1f}% {low:3.0f} to {high:3.0f}{precision:10.1f}%{f1:7.1f}%"
        _say(f"{figures.format(**row)}  {name}")
    if result.confused:
        _say("most confused:")
    for actual, predicted, count in result.confused:
        _say(f"{count:5}  {actual} taken for {predicted}")


@app.command()
def embed(
    model: Model,
    photos: PhotoList,
    out: Annotated[Path, Option(help="FILE.npz, for the arrays paths and features.")],
    batch_size: BatchSize = None,
    compile: Compile = False,
    precision: Precision = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Write each photo's features, for search or clustering."""
    options = dict(locals())
    with _naming_skipped() as on_skip:
        workflow.embed(**options, on_skip=on_skip)
        _say(f"wrote {out}")


@app.command()
def explain(
    model: Model,
    photos: PhotoList,
    out: Annotated[Path, Option(help="The picture to write, such as why.png.")],
    cam: Annotated[str, Option(help="grad for Grad-CAM, or score for the far slower Score-CAM.")] = "grad",
    overwrite: Overwrite = False,
) -> None:
    """Draw what the model looked at."""
    for result in workflow.explain(model, photos, out, cam=cam, overwrite=overwrite):
        _say(f"{result.path}: {result.label} ({result.probability:.1%})")
    _say(f"wrote {out}")


@app.command()
def export(
    model: Model,
    out: Annotated[Path, Option(help="MODEL.onnx, or MODEL.pt2 for torch.export.")],
    overwrite: Overwrite = False,
) -> None:
    """Write a file that takes normalised floats and gives logits, for any batch size."""
    workflow.export(model, out, overwrite=overwrite)
    _say(f"wrote {out}")


@contextmanager
def _naming_skipped() -> Iterator[Callable[[str], None]]:
    """Name each skipped photo on stderr as it comes, and exit with 1 once the rest are written."""
    skipped = []

    def on_skip(reason: str) -> None:
        skipped.append(reason)
        log.warning(reason)

    yield on_skip
    if skipped:
        sys.exit(1)


def _parse_columns(text: str) -> dict[str, str]:
    pairs = [pair.partition("=") for pair in text.split(",") if pair.strip()]
    if not all(header for _, _, header in pairs):
        raise ValueError(f"--columns takes pairs such as path=file_name,label=species, got {text!r}")
    return {name.strip(): header for name, _, header in pairs}


def _parse_setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"--set takes NAME=VALUE, got {text!r}")
    with suppress(json.JSONDecodeError):  # otherwise it is text
        value = json.loads(value.lower() if value in ("True", "False") else value)
    return name.replace("-", "_"), value


def _say(line: str) -> None:
    """Print a line whatever names it holds, on any console."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(line).encode(encoding, "backslashreplace").decode(encoding))
