"""The `fgvc-layers` command: arguments in, messages out."""

import json
import logging
import sys
import warnings
from collections import deque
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

Data = Annotated[
    Path, Argument(help="Class folders, a CSV, or CUB-200-2011, NABirds, Stanford Cars or FGVC-Aircraft.")
]
Model = Annotated[Path, Argument(metavar="DIR", help="A run or a saved model.")]
PhotoList = Annotated[list[Path], Argument(help="Photos, or folders of them.")]
BatchSize = Annotated[int | None, Option(help="Photos at a time. [default: by device]")]
Precision = Annotated[str, Option(help="bf16, fp16 or no; auto suits the hardware.")]
Compile = Annotated[
    bool, Option("--compile", help="Compile the model's blocks, and replay steps as CUDA graphs.")
]
Json = Annotated[bool, Option("--json", help="Print JSON, an object a line.")]
Csv = Annotated[Path | None, Option(help="Write a row for each photo into this file.")]


def main() -> None:
    """Run the command line. Bad input gets one line on stderr and a non-zero exit."""
    handler = logging.StreamHandler()
    handler.format = lambda record: printable(record.getMessage())  # type: ignore[method-assign]
    log = logging.getLogger("fgvc_layers")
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
    _say(f"held-out accuracy: {top1:.1f}%")
    _say(f"what the model looked at: {folder / 'explanation.png'}")


@app.command()
def train(
    data: Data,
    out: Annotated[Path | None, Option(help="A folder for the run. [default: a new one under runs]")] = None,
    method: Annotated[str | None, Option(help=f"{', '.join(METHODS)}. [default: the recipe's]")] = None,
    backbone: Annotated[str | None, Option(help="A timm model name. [default: the recipe's]")] = None,
    img_size: Annotated[
        int | None, Option(help="The input's side, in pixels. [default: the recipe's]")
    ] = None,
    init: Annotated[Path | None, Option(metavar="RUN", help="Start from this saved model.")] = None,
    recipe: Annotated[str, Option(help=f"{', '.join(['default', *recipe_owners()])}.")] = "default",
    epochs: Annotated[
        int | None, Option(help="0 stops after the frozen fit. [default: the recipe's]")
    ] = None,
    batch_size: Annotated[int | None, Option(help="For each device. [default: the recipe's]")] = None,
    seed: Annotated[int, Option(help="Decides the new weights, the order, the crops and any hold-out.")] = 0,
    resume: Annotated[bool, Option("--resume", help="Go on with the run in --out.")] = False,
    compile: Compile = False,
    precision: Precision = "auto",
    grad_checkpointing: Annotated[
        bool, Option("--grad-checkpointing", help="Trade time for memory.")
    ] = False,
    workers: Annotated[int | None, Option(help="Processes that decode photos. [default: by device]")] = None,
    settings: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="NAME=VALUE",
            help="A recipe field or factory argument, such as k=20. Repeatable.",
        ),
    ] = None,
) -> None:
    """Train a model on a folder of photos, or on a CSV of them."""
    flags = {"backbone": backbone, "img_size": img_size, "epochs": epochs, "batch_size": batch_size}
    given: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    workflow.train(
        data,
        out,
        method=method,
        init=init,
        recipe=recipe,
        seed=seed,
        resume=resume,
        compile=compile,
        precision=precision,
        grad_checkpointing=grad_checkpointing,
        workers=workers,
        **given | dict(map(_parse_setting, settings or [])),
    )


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
) -> None:
    """Name what each photo shows."""
    results = workflow.predict_each(
        model, photos, top_k=top_k, csv=csv, batch_size=batch_size, compile=compile, precision=precision
    )
    if csv and not as_json:
        deque(results, maxlen=0)
        _say(f"wrote {csv}")
    for result in results:
        if as_json:
            top = [{"label": label, "probability": probability} for label, probability in result.top]
            print(json.dumps({"path": str(result.path), **top[0], "top": top}))
        else:
            _say(str(result.path))
            for label, probability in result.top:
                _say(f"  {probability:6.1%}  {label}")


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
) -> None:
    """Measure accuracy on labelled photos."""
    result = workflow.evaluate(
        model, data, split=split, csv=csv, batch_size=batch_size, compile=compile, precision=precision
    )
    if as_json:
        print(json.dumps(asdict(result)))
        return
    _say(f"{result.photos} photos ({result.split})")
    figures = {"top-1": result.top1, "top-5": result.top5, "mean per class": result.mean_per_class}
    for name, value in (figures | {f"{head} head": top1 for head, top1 in result.heads.items()}).items():
        _say(f"{name:<17}{value:6.1f}%")
    _say("photos  recall  class, the worst first")
    for name, row in sorted(result.classes.items(), key=lambda item: item[1]["recall"]):
        _say(f"{row['photos']:6}{row['recall']:7.1f}%  {name}")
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
) -> None:
    """Write each photo's features, for search or clustering."""
    workflow.embed(model, photos, out, batch_size=batch_size, compile=compile, precision=precision)
    _say(f"wrote {out}")


@app.command()
def explain(
    model: Model,
    photos: PhotoList,
    out: Annotated[Path, Option(help="The picture to write, such as why.png.")],
    cam: Annotated[str, Option(help="grad for Grad-CAM, or score for the far slower Score-CAM.")] = "grad",
) -> None:
    """Draw what the model looked at."""
    for result in workflow.explain(model, photos, out, cam=cam):
        _say(f"{result.path}: {result.label} ({result.probability:.1%})")
    _say(f"wrote {out}")


@app.command()
def export(
    model: Model, out: Annotated[Path, Option(help="MODEL.onnx, or MODEL.pt2 for torch.export.")]
) -> None:
    """Write a file that takes normalised floats and gives logits, for any batch size."""
    workflow.export(model, out)
    _say(f"wrote {out}")


def _parse_setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"--set takes NAME=VALUE, got {text!r}")
    try:
        parsed = json.loads(value.lower() if value in ("True", "False") else value)
    except json.JSONDecodeError:
        parsed = value
    return name.replace("-", "_"), parsed


def _say(line: str) -> None:
    """Print a line whatever names it holds, on any console."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(line).encode(encoding, "backslashreplace").decode(encoding))
