import pytest
import torch

from fgvc_layers.workflow.precision import AUTOCAST_DTYPES, prediction_dtype, resolve_precision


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
