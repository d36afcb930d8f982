"""Photos as feature vectors."""

from collections.abc import Callable, Iterable
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

from fgvc_layers.workflow.data.files import Photo, StrPath, find_photos
from fgvc_layers.workflow.inference import FeatureReader, ModelOrFolder, open_model
from fgvc_layers.workflow.outputs import check_output, writing
from fgvc_layers.workflow.progress import log


def embed(
    model: ModelOrFolder,
    photos: Photo | Iterable[Photo],
    out: StrPath,
    *,
    overwrite: bool = False,
    batch_size: int | None = None,
    compile: bool = False,
    precision: str = "auto",
    on_skip: Callable[[str], object] | None = log.warning,
) -> None:
    """Write the arrays `paths` (N,) and `features` (N, D) into `out`. The options are `predict_each`'s."""
    check_output(out, overwrite, ".npz")
    found, network, paths = find_photos(photos), open_model(model, precision, classifies=False), list[str]()
    with writing(out, overwrite) as partial, partial.open("wb") as file, TemporaryFile() as spool:
        table = np.memmap(spool, np.float32, "w+", shape=(len(found), network.num_features))
        for rows, features in FeatureReader(network, found, precision, batch_size, compile, on_skip):
            table[len(paths) :][: len(rows)] = features.float().cpu().numpy()
            paths += (str(found[row] if isinstance(found[row], Path) else row) for row in rows)
        np.savez(file, paths=paths, features=table[: len(paths)])
