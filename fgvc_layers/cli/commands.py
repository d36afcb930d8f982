"""One function for each subcommand."""

import json
import unicodedata
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from fgvc_layers import workflow

app = Typer(
    help="Train, run, explain and export fine-grained classifiers.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

Data = Annotated[
    Path, Argument(help="Class folders, or CUB-200-2011, NABirds, Stanford Cars or FGVC-Aircraft.")
]
Model = Annotated[Path, Argument(metavar="DIR", help="A run or a saved model.")]
PhotoList = Annotated[list[Path], Argument(help="Photos, or folders of them.")]
BatchSize = Annotated[int, Option(help="Photos at a time.")]
Compile = Annotated[
    bool, Option("--compile", help="Compile the model's blocks, and replay steps as CUDA graphs.")
]
Json = Annotated[bool, Option("--json", help="Print JSON, an object a line.")]


@app.command()
def demo(out: Annotated[Path | None, Option(help="[default: a new fgvc-demo folder]")] = None) -> None:
    """Train on drawn birds that differ in one small part, and explain the result."""
    folder, top1 = workflow.demo(out)
    _say(f"held-out accuracy: {top1:.1f}%")
    _say(f"what the model looked at: {folder / 'explanation.png'}")


@app.command()
def train(
    data: Data,
    out: Annotated[Path, Option(help="A new folder for the model, its metrics and its checkpoint.")],
    method: Annotated[str, Option(help="transifc, transifc_plus, pmg or plain.")] = "transifc",
    backbone: Annotated[str | None, Option(help="A timm model name. [default: the paper's]")] = None,
    img_size: Annotated[int, Option(help="The side of the model's input, in pixels.")] = 448,
    recipe: Annotated[str, Option(help="default, pmg_paper or transifc_paper.")] = "default",
    epochs: Annotated[int | None, Option(help="[default: the recipe's]")] = None,
    batch_size: Annotated[int | None, Option(help="For each device. [default: the recipe's]")] = None,
    seed: Annotated[int, Option(help="Decides the new weights, the order, the crops and any hold-out.")] = 0,
    resume: Annotated[bool, Option("--resume", help="Go on with the run in --out.")] = False,
    compile: Compile = False,
    precision: Annotated[str, Option(help="bf16, fp16 or no; auto suits the hardware.")] = "auto",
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
    """Train a model on a folder of photos."""
    flags = {"backbone": backbone, "img_size": img_size, "epochs": epochs, "batch_size": batch_size}
    given: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    workflow.train(
        data,
        out,
        method=method,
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
    batch_size: BatchSize = 32,
    compile: Compile = False,
    as_json: Json = False,
) -> None:
    """Name what each photo shows."""
    for result in workflow.predict(model, photos, top_k=top_k, batch_size=batch_size, compile=compile):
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
    batch_size: BatchSize = 32,
    compile: Compile = False,
    as_json: Json = False,
) -> None:
    """Measure accuracy on labelled photos."""
    result = workflow.evaluate(model, data, split=split, batch_size=batch_size, compile=compile)
    if as_json:
        print(json.dumps(asdict(result)))
        return
    _say(f"{result.photos} photos ({result.split})")
    figures = {"top-1": result.top1, "top-5": result.top5, "mean per class": result.mean_per_class}
    for name, value in (figures | {f"{head} head": top1 for head, top1 in result.heads.items()}).items():
        _say(f"{name:<15}{value:6.1f}%")
    if result.confused:
        _say("most confused:")
    for actual, predicted, count in result.confused:
        _say(f"{count:5}  {actual} taken for {predicted}")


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
    """Print a line in which a file's or class's name cannot act as terminal codes."""
    print("".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") else c for c in line))
