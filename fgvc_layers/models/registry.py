"""Our models under timm's names, so that `timm.create_model` builds them and opens saved folders."""

from collections.abc import Callable
from typing import Any

from timm.models import generate_default_cfgs, load_pretrained, register_model

from fgvc_layers.models.base import Classifier
from fgvc_layers.models.baseline import plain
from fgvc_layers.models.multi_granularity import pmg
from fgvc_layers.models.trans_ifc import transifc, transifc_plus

FACTORIES: dict[str, Callable[..., Classifier]] = {
    "pmg": pmg,
    "transifc": transifc,
    "transifc_plus": transifc_plus,
    "plain": plain,
}

_SWIN_BASE = "swin_base_patch4_window12_384.ms_in22k"
_MODELS: dict[str, tuple[str, dict[str, str]]] = {
    "pmg_resnet50": ("pmg", {"backbone": "resnet50.tv_in1k"}),
    "pmg_vgg16_bn": ("pmg", {"backbone": "vgg16_bn.tv_in1k"}),
    "transifc_swin_tiny": ("transifc", {"backbone": "swin_tiny_patch4_window7_224.ms_in1k"}),
    "transifc_swin_base": ("transifc", {"backbone": _SWIN_BASE}),
    "transifc_plus_swin_base": ("transifc_plus", {"backbone": _SWIN_BASE}),
    # These take `backbone=`, and are what saved folders name.
    **{f"fgvc_{method}": (method, {}) for method in FACTORIES},
}

# timm reads this name from the module of each function that it registers.
default_cfgs = generate_default_cfgs({name: {"input_size": (3, 448, 448)} for name in _MODELS})

_PREPROCESSING = ("mean", "std", "interpolation", "crop_pct", "crop_mode")
_WEIGHT_SOURCES = ("file", "hf_hub_id", "url", "state_dict")


def _register(name: str, method: str, preset: dict[str, str]) -> None:
    def create(
        pretrained: bool = False,
        pretrained_cfg: Any = None,
        pretrained_cfg_overlay: dict[str, Any] | None = None,
        cache_dir: Any = None,
        pretrained_model_args: Any = None,  # timm has already merged these into `args`
        **args: Any,
    ) -> Classifier:
        given = pretrained_cfg.to_dict() if hasattr(pretrained_cfg, "to_dict") else pretrained_cfg
        cfg = {**(given if isinstance(given, dict) else {}), **(pretrained_cfg_overlay or {})}
        is_saved = any(cfg.get(key) for key in _WEIGHT_SOURCES)
        model = FACTORIES[method](**{**preset, "pretrained_backbone": pretrained and not is_saved, **args})
        if is_saved:
            _restore(model, cfg, pretrained, cache_dir)
        else:
            model.pretrained_cfg.update(pretrained_cfg_overlay or {})
        return model

    create.__name__ = create.__qualname__ = name
    register_model(create)


def _restore(model: Classifier, saved: dict[str, Any], load_weights: bool, cache_dir: Any) -> None:
    """Take a saved model's weights, preprocessing and class names, as far as they still apply."""
    own = model.pretrained_cfg
    if load_weights:
        in_chans = own["input_size"][0]
        load_pretrained(model, {**own, **saved}, model.num_classes, in_chans, cache_dir=cache_dir)
    if len(saved.get("mean", own["mean"])) == len(own["mean"]):
        found = {key: saved[key] for key in _PREPROCESSING if key in saved}
        own.update({key: tuple(value) if isinstance(value, list) else value for key, value in found.items()})
    if saved.get("label_names") and len(saved["label_names"]) == model.num_classes:
        own["label_names"] = list(saved["label_names"])


for _name, (_method, _preset) in _MODELS.items():
    _register(_name, _method, _preset)
