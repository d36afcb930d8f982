"""Models and layers as files that run without this package."""

import copy
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from timm.data import resolve_model_data_config
from torch import Tensor, nn

from fgvc_layers.models import Classifier, load
from fgvc_layers.workflow.data.files import StrPath
from fgvc_layers.workflow.inference import ModelOrFolder, class_names
from fgvc_layers.workflow.outputs import check_output, writing

# What timm's config leaves unsaid: turn the photo upright, and divide by 255 before the mean and std.
_PHOTO_READING = {"apply_exif_orientation": True, "divide_by": 255, "layout": "NCHW"}


def export(
    model: ModelOrFolder,
    out: StrPath,
    example: Tensor | Sequence[Tensor] | None = None,
    *,
    overwrite: bool = False,
) -> None:
    """Write a model, a saved folder or any layer, in eval mode and with a dynamic batch.

    A model's file takes normalised floats named "images", gives "logits", and carries
    "label_names" and "preprocessing" as JSON: in ONNX's metadata, or as `torch.export`'s extra files.

    Args:
        out: Ends in ".onnx" for ONNX, or ".pt2" for `torch.export`.
        example: An input, or for HSFA a list of them. Our models need none.
    """
    out = Path(out)
    check_output(out, overwrite, ".onnx", ".pt2")
    module = copy.deepcopy(model).cpu().eval() if isinstance(model, nn.Module) else load(model)
    metadata, names = {}, dict[str, Any]()
    if isinstance(module, Classifier):
        config = resolve_model_data_config(module) | _PHOTO_READING
        config["mode"] = "L" if config["input_size"][0] == 1 else "RGB"
        metadata = {"label_names": json.dumps(class_names(module)), "preprocessing": json.dumps(config)}
        names = {"input_names": ["images"], "output_names": ["logits" if module.num_classes else "features"]}
        if example is None:
            example = next(module.parameters()).new_zeros(1, *config["input_size"])
    if example is None:
        raise ValueError(f"exporting a {type(module).__name__} needs an example input, got none")

    # An example batch of one would be taken for a constant.
    tensors = [x.detach().cpu()[[0, 0]] for x in ([example] if isinstance(example, Tensor) else example)]
    batch = {0: "batch" if out.suffix.lower() == ".onnx" else torch.export.Dim.DYNAMIC}
    args, shapes = (tensors[0], batch) if isinstance(example, Tensor) else (tensors, [batch] * len(tensors))

    with writing(out, overwrite) as partial:
        if out.suffix.lower() == ".pt2":
            with partial.open("wb") as file:
                exported = torch.export.export(module, (args,), dynamic_shapes=(shapes,))
                torch.export.save(exported, file, extra_files=metadata)
            return
        program = torch.onnx.export(module, (args,), dynamic_shapes=(shapes,), verbose=False, **names)
        assert program is not None
        program.model.metadata_props.update(metadata)
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # stack traces, with this machine's paths
        partial.write_bytes(program.model_proto.SerializeToString())
