"""`register`: how a method becomes known to `load`, to `train` and to timm."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, overload

from timm.models import generate_default_cfgs, load_pretrained, register_model

from fgvc_layers.models.backbone import Backbone
from fgvc_layers.models.classifier import Classifier
from fgvc_layers.models.position import fit_positions

Factory = Callable[..., Classifier]
Settings = Mapping[str, Any]

ARCHITECTURE_PREFIX = "fgvc_"
PREPROCESSING = ("mean", "std", "interpolation", "crop_pct", "crop_mode")
_WEIGHT_SOURCES = ("file", "hf_hub_id", "url", "state_dict")


@dataclass(frozen=True)
class Method:
    """A factory, and what was registered with it."""

    factory: Factory
    recipes: Mapping[str, Settings]
    loss_options: dict[str, Any]
    former_defaults: Settings
    migrate: Callable[[dict[str, Any]], dict[str, Any]]

    def upgrade(self, saved: Settings) -> dict[str, Any]:
        """The factory's arguments for a model that this or an earlier release saved."""
        return self.migrate({"resize_to_patches": False, **self.former_defaults, **saved})


METHODS: dict[str, Method] = {}
# timm reads this name from the module of each function that it registers.
default_cfgs: dict[str, Any] = {}


@overload
def register[F: Factory](factory: F, /) -> F: ...
@overload
def register[F: Factory](**options: Any) -> Callable[[F], F]: ...
def register(  # type: ignore[misc]
    factory: Any = None,
    /,
    *,
    recipes: Mapping[str, Settings] | None = None,
    presets: Mapping[str, Settings] | None = None,
    loss_options: dict[str, Any] | None = None,
    former_defaults: Settings | None = None,
    migrate: Callable[[dict[str, Any]], dict[str, Any]] = dict,
) -> Any:
    """Make `factory(backbone, num_classes, ...)` a method under its own name, and timm's `fgvc_<name>`.

    Its models record the arguments that they were built with, which is what `save` writes.

    Args:
        recipes: Settings of `train`, by the recipe's name. Those of "default" apply to this method
            alone, and any other name is a whole recipe.
        presets: More names for timm, each with its arguments.
        loss_options: The keywords of the model's `losses` that `train` takes, with their defaults.
        former_defaults: For an argument that was added later, what a model saved without it had.
        migrate: Makes any other change that a saved model's arguments need.
    """
    if factory is None:
        options = {"recipes": recipes, "presets": presets, "loss_options": loss_options}
        return partial(register, **options, former_defaults=former_defaults, migrate=migrate)
    name, signature = factory.__name__, inspect.signature(factory)
    if name in METHODS and METHODS[name].factory.__module__ != factory.__module__:
        raise ValueError(f"{METHODS[name].factory.__module__} has a method {name!r} already; rename yours")

    @wraps(factory)
    def build(*args: Any, resize_to_patches: bool | None = None, **kwargs: Any) -> Classifier:
        model = factory(*args, **kwargs)
        if not isinstance(model, Classifier):
            raise TypeError(f"{name} must return a Classifier, got {type(model).__name__}")
        _record_call(model, name, signature.bind(*args, **kwargs))
        # Set here, since a model saved without resizing must stay so even if its factory has no such keyword.
        for module in model.modules():
            if isinstance(module, Backbone) and resize_to_patches is not None:
                module.resize_to_patches = resize_to_patches
        model.factory_args["resize_to_patches"] = model.backbone.resize_to_patches
        return model

    METHODS[name] = Method(build, recipes or {}, loss_options or {}, former_defaults or {}, migrate)
    for timm_name, preset in {ARCHITECTURE_PREFIX + name: {}, **(presets or {})}.items():
        _register_with_timm(timm_name, METHODS[name], preset)
    return build


def method_of(model: Classifier) -> str:
    if "architecture" not in model.pretrained_cfg:
        why = "no registered factory built it; build it in a function marked @register"
        raise ValueError(f"this {type(model).__name__} could not be opened again, since {why}")
    return model.pretrained_cfg["architecture"].removeprefix(ARCHITECTURE_PREFIX)


def _record_call(model: Classifier, name: str, call: inspect.BoundArguments) -> None:
    """Record the factory's arguments, with the values that the model resolved them to."""
    rest = next((p.name for p in call.signature.parameters.values() if p.kind is p.VAR_KEYWORD), "")
    given = (call.arguments.keys() | call.arguments.get(rest, {}).keys()) - {rest}
    call.apply_defaults()
    args = dict(call.arguments)
    args |= args.pop(rest, {})
    # Save Backbone's arguments, except those that the factory hard-codes.
    passed_on = model.factory_args.keys() - model.fixed if rest else set()
    resolved = {key: value for key, value in model.factory_args.items() if key in args or key in passed_on}
    args.pop("cache_dir", None)
    model.fixed = given  # in case another factory called this one
    model.pretrained_cfg.update(
        architecture=ARCHITECTURE_PREFIX + name,
        factory_args=args | resolved,
        classifier=list(model.classifiers()),
    )


def _register_with_timm(name: str, method: Method, preset: Settings) -> None:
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
        has_weights = any(cfg.get(key) for key in _WEIGHT_SOURCES)
        if cfg.get("source") in ("local-dir", "hf-hub"):  # a saved model
            args = method.upgrade({**cfg.get("factory_args", {}), **args})
        elif "pretrained_backbone" not in args:
            args["pretrained_backbone"] = pretrained and not has_weights
        model = method.factory(**{**preset, **args}, **({"cache_dir": cache_dir} if cache_dir else {}))
        if pretrained and has_weights:
            source = {**model.pretrained_cfg, **cfg}
            fit = partial(fit_positions, saved_size=source["input_size"])
            load_pretrained(model, source, model.num_classes, model.input_size[0], fit, cache_dir=cache_dir)
        restore_config(model, cfg)
        return model

    create.__name__ = create.__qualname__ = name
    default_cfgs.update(generate_default_cfgs({name: {"input_size": (3, 448, 448)}}))
    register_model(create)


def restore_config(model: Classifier, saved: Settings) -> None:
    """Take a saved model's preprocessing and class names, as far as they still apply."""
    cfg = model.pretrained_cfg
    if len(saved.get("mean", cfg["mean"])) == len(cfg["mean"]):
        found = {key: saved[key] for key in PREPROCESSING if key in saved}
        cfg.update({key: tuple(value) if isinstance(value, list) else value for key, value in found.items()})
    if saved.get("label_names") and len(saved["label_names"]) == model.num_classes:
        cfg["label_names"] = list(saved["label_names"])
