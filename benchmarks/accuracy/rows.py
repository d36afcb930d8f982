"""What is trained, table by table, the most important first."""

from typing import NamedTuple

from fgvc_layers.workflow.settings import Settings

SWIN_T, RESNET_50, RESNET_18 = "swin_tiny_patch4_window7_224.ms_in1k", "resnet50.tv_in1k", "resnet18.a1_in1k"
SWIN_B = "swin_base_patch4_window12_384.ms_in22k"
NAMES = {SWIN_T: "Swin-T", RESNET_50: "ResNet-50", RESNET_18: "ResNet-18", SWIN_B: "Swin-B"}


class Row(NamedTuple):
    label: str
    method: str
    recipe: str
    variant: str  # "random tokens", "authors" or ""
    settings: dict
    frozen: bool = False

    def resolve(self):
        return Settings(self.method, self.recipe, self.settings)


def tables(epochs, max_img_size):
    def row(label, method, backbone, img_size, recipe="default", variant="", **settings):
        size = min(img_size, max_img_size)
        length = {} if label.startswith("the paper's") else {"epochs": epochs}
        settings = {"backbone": backbone, "img_size": size, **length, **settings}
        return Row(f"{NAMES[backbone]}, {size} px: {label}", method, recipe, variant, settings)

    def transifc(label, **settings):
        return row(label, "transifc", SWIN_T, 448, **settings)

    def ffa_alone(label, **settings):
        return transifc(f"FFA alone, {label}", hsfa=False, last_average=False, **settings)

    def pmg(label, **settings):
        return row(label, "pmg", RESNET_18, 224, **settings)

    def timed(label, **settings):
        return row(label, "pmg", RESNET_50, 448, **settings)

    def tuning(method, backbone, rate):
        start = {"backbone_lr": rate, "head_lr": 1e-3, "label_smoothing": 0.1, "schedule": "joint"}
        start |= {"k": 30} if method == "transifc" else {}
        changes = [
            {},
            *({"backbone_lr": float(f"{rate * factor:.1g}")} for factor in (1 / 3, 3)),
            *({"head_lr": head} for head in (3e-3, 1e-2 if method == "plain" else 3e-4)),
            {"label_smoothing": 0},
            *({"k": k} for k in (10, 20) if method == "transifc"),
            *({"schedule": schedule} for schedule in ("rotate", "paper") if method == "pmg"),
        ]
        for change in changes:
            named = "".join(f", {name}={value}" for name, value in change.items())
            yield row(f"`{method}`{named}", method, backbone, 224, **start | change)

    def frozen(of):
        settings = of.settings | {"img_size": 448, "epochs": 30, "head_lr": 1e-3}
        return of._replace(label=f"Swin-T, 448 px: {of.label.split(': ')[1]}", settings=settings, frozen=True)

    branches = [
        transifc("the default"),
        transifc("the last stage's average alone", ffa=False, hsfa=False),
        ffa_alone("distance"),
        ffa_alone("random tokens", variant="random tokens"),
        ffa_alone("cosine", similarity="cosine"),
        ffa_alone("L2", similarity="l2"),
        *(ffa_alone(f"k = {k}", k=k) for k in (10, 60)),
        transifc("HSFA alone", ffa=False, last_average=False),
        transifc("FFA and HSFA, without the average", last_average=False),
        transifc("the plus form", pool="ffa"),
        transifc("MAP loss", loss="map"),
    ]
    methods = ("plain", "transifc", "transifc_plus", "pmg")
    shorter = sorted({epochs * sixths // 6 for sixths in (3, 4, 5)} - {1})  # the first epoch is never timed
    return {
        "methods": [
            row(f"`{method}`", method, *backbone)
            for backbone in ((SWIN_T, 448), (RESNET_50, 448), (RESNET_18, 224))
            for method in methods
        ],
        "transifc": [
            *branches,
            transifc("no position embedding", pos_embed="none"),
            transifc("sine position embedding", pos_embed="sine"),
            transifc("`transifc_paper`, at batch 16", recipe="transifc_paper", batch_size=16),
            *(row(f"`{method}`", method, SWIN_T, 224) for method in methods[:2] if max_img_size > 224),
        ],
        "frozen": [frozen(entry) for entry in branches],
        "pmg": [
            *(pmg(f"`{schedule}`", schedule=schedule) for schedule in ("rotate", "joint", "paper")),
            pmg("`paper` without the jigsaw", schedule="paper", jigsaw=False),
            *(pmg(f"S = {count}", num_stages=count) for count in (1, 2, 4)),
            pmg("`pmg_paper`", recipe="pmg_paper"),
        ],
        "time": [
            timed("the authors' form", recipe="pmg_paper", variant="authors"),
            timed("`pmg_paper`", recipe="pmg_paper"),
            timed("the default"),
            *(timed(f"the default, for {fewer} epochs", epochs=fewer) for fewer in shorter),
        ],
        "tuning": [
            entry
            for backbone, rate in ((SWIN_T, 1.5e-4), (RESNET_50, 6e-5), (RESNET_18, 7e-4))
            for method in ("plain", "transifc", "pmg")
            for entry in tuning(method, backbone, rate)
        ],
        "papers": [
            *(
                row(f"the paper's `{method}`", method, SWIN_B, 448, "transifc_paper")
                for method in methods[:3]
            ),
            *(row(f"the paper's `{method}`", method, RESNET_50, 448, "pmg_paper") for method in methods[::3]),
        ],
    }
