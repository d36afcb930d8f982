"""The `fgvc-layers` command: arguments in, messages out."""

import logging
import sys
import warnings

import torch


def main() -> None:
    """Run the command line. Bad input gets one line on stderr and a non-zero exit."""
    try:
        from PIL.Image import DecompressionBombWarning
        from typer import Abort, TyperException

        from fgvc_layers.cli.commands import app
    except ModuleNotFoundError as error:
        sys.exit(f"error: the command line needs {error.name}; install fgvc_layers with its [train] extra")

    log = logging.getLogger("fgvc_layers")
    log.setLevel(logging.INFO)
    log.handlers, log.propagate = [logging.StreamHandler()], False
    # Pillow warns at half its pixel limit, which a phone's photo can reach. The limit itself stays.
    warnings.simplefilter("ignore", DecompressionBombWarning)
    try:
        sys.exit(app(standalone_mode=False))
    except Abort:
        sys.exit(130)
    except torch.OutOfMemoryError:
        sys.exit("error: the GPU ran out of memory; lower --batch-size, or train with --grad-checkpointing")
    except TyperException as error:
        sys.exit(f"error: {error.format_message()} (see --help)")
    except (ValueError, TypeError, OSError, FloatingPointError) as error:
        sys.exit("error: " + " ".join(line.strip() for line in str(error).splitlines()))
