"""Photos as feature vectors."""

import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from fgvc_layers.layers.checks import check_choice
from fgvc_layers.workflow.data.files import StrPath, find_photos
from fgvc_layers.workflow.data.fingerprints import check_readable
from fgvc_layers.workflow.inference import ModelOrFolder, batched_features, open_model
from fgvc_layers.workflow.outputs import check_output, writing


def embed(
    model: ModelOrFolder,
    photos: StrPath | Iterable[StrPath],
    out: StrPath,
    *,
    batch_size: int | None = None,
    compile: bool = False,
    precision: str = "auto",
) -> None:
    """Write the arrays `paths` (N,) and `features` (N, num_features) into `out`, a batch at a time."""
    out = Path(out)
    check_choice("the features' suffix", out.suffix.lower(), (".npz",))
    check_output(out)
    paths = find_photos(photos)
    network = open_model(model, precision)
    check_readable(paths)
    header = {"descr": "<f4", "fortran_order": False, "shape": (len(paths), network.num_features)}
    with writing(out) as partial, zipfile.ZipFile(partial, "w") as archive:
        with archive.open("paths.npy", "w", force_zip64=True) as file:
            np.save(file, np.array([str(path) for path in paths]))
        with archive.open("features.npy", "w", force_zip64=True) as file:
            np.lib.format.write_array_header_1_0(file, header)
            for features in batched_features(network, paths, batch_size, compile, precision):
                file.write(features.float().cpu().numpy().astype("<f4").tobytes())
