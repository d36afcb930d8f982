"""Building timm's networks by name."""

import json
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import timm
from timm.models import load_model_config_from_hf, parse_model_name

from fgvc_layers.layers.checks import check_fraction

_DEFAULT_DROP_PATH = 0.1
# These say where weights came from. A saved model holds the weights, and must need no other file.
_WEIGHT_SOURCE_ARGS = ("checkpoint_path", "pretrained_cfg", "pretrained_cfg_overlay", "cache_dir")


def create_network(
    name: str,
    pretrained: bool,
    input_size: tuple[int, int, int],
    drop_path_rate: float | str,
    args: dict[str, Any],
    cache_dir: Any,
) -> tuple[Any, dict[str, Any]]:
    """The network without its classifier, and the factory arguments that build it again offline."""
    offline_name, cfg, source_args = _look_up(name, cache_dir)
    args = {**source_args, **args}
    size = {"img_size": input_size[1:]} if cfg.get("fixed_input_size") else {}
    options = {"pretrained": pretrained, "num_classes": 0, "in_chans": input_size[0], "cache_dir": cache_dir}
    options |= size | args
    rate = (
        _DEFAULT_DROP_PATH if drop_path_rate == "auto" else check_fraction("drop_path_rate", drop_path_rate)
    )
    try:
        net = timm.create_model(name, drop_path_rate=rate, **options)
    except OSError as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise OSError(
            f"cannot get the weights of the backbone {name!r} ({cause}); check the connection, or "
            "choose another with --backbone, such as local-dir:FOLDER"
        ) from error
    except (TypeError, AssertionError) as error:
        if "drop_path_rate" not in str(error):
            raise
        if drop_path_rate not in ("auto", 0):
            raise ValueError(f"it has no drop path, got drop_path_rate={rate}; use 0") from error
        net, rate = timm.create_model(name, **options), 0.0
    kept = {key: value for key, value in args.items() if key not in _WEIGHT_SOURCE_ARGS}
    return net, {"backbone": offline_name, "drop_path_rate": rate, "backbone_args": kept}


def _look_up(name: str, cache_dir: Any) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The registry's name for the same network, its pretrained config, and its arguments."""
    source, location = parse_model_name(name)
    if source is not None:
        if source == "hf-hub":
            cfg, architecture, args = load_model_config_from_hf(location, cache_dir)
        else:
            config = json.loads(Path(location, "config.json").read_bytes())
            cfg, architecture = config.get("pretrained_cfg", config), config["architecture"]
            args = config.get("model_args") or {}
        ours = ("num_classes", "in_chans", "img_size", "drop_path_rate")
        return architecture, cfg, {key: value for key, value in args.items() if key not in ours}
    if not timm.is_model(name):
        similar = get_close_matches(name.split(".")[0], timm.list_models()) or "timm.list_models()"
        raise ValueError(f"there is no such backbone in timm; try one of {similar}")
    try:
        registered = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        tags = timm.list_pretrained(name.split(".")[0] + ".*")
        raise ValueError(f"it has an unknown tag; use one of {tags}") from error
    if registered is None:
        return name, {}, {}
    # Name the tag: a later timm may pick another default, with other layers.
    tagged = f"{name}.{registered.tag}" if registered.tag and "." not in name else name
    return tagged, registered.to_dict(), {}
