from types import SimpleNamespace

import pytest
import torch

from fgvc_layers import save
from fgvc_layers.workflow.inference import open_model
from fgvc_layers.workflow.precision import AUTOCAST_DTYPES, prediction_dtype, resolve_precision
from tests import tiny


@pytest.mark.parametrize(
    ("device_type", "native_bf16", "expected"),
    [
        ("cpu", True, torch.bfloat16),
        ("cpu", False, None),
        ("cuda", True, torch.bfloat16),
        ("cuda", False, torch.float16),
        ("mps", True, None),
    ],
)
def test_auto_takes_bfloat16_only_where_it_is_native(device_type, native_bf16, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native_bf16})
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation=True: native_bf16 or including_emulation
    )
    assert AUTOCAST_DTYPES[resolve_precision("auto", torch.device(device_type))] == expected
    assert prediction_dtype("auto", torch.device(device_type)) == (
        None if expected == torch.float16 else expected
    )


def test_an_unknown_precision_is_refused():
    with pytest.raises(ValueError, match="precision.*'fp8'"):
        resolve_precision("fp8", torch.device("cpu"))


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [("gfx906:sramecc+:xnack-", "fp16"), ("gfx1030", "fp16"), ("gfx90a:xnack-", "bf16"), ("gfx1100", "bf16")],
)
def test_an_amd_card_without_native_bf16_gets_fp16(architecture, expected, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(gcnArchName=architecture)
    )
    assert resolve_precision("auto", torch.device("cuda")) == expected


def test_attention_is_chosen_only_for_a_model_that_a_command_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    model, images = tiny.build("plain", "vit", img_size=56).eval(), torch.randn(2, 3, 56, 56)
    save(model, tmp_path)
    opened = [open_model(model, "auto"), open_model(tmp_path, "no"), open_model(tmp_path, "auto")]
    fused = [{block.attn.fused_attn for block in each.backbone.net.blocks} for each in opened]
    assert fused == [{True}, {True}, {False}]
    torch.testing.assert_close(opened[2](images), model(images), rtol=0, atol=1e-4)
