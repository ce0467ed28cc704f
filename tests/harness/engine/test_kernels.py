import pytest
import torch

from harness.engine import kernels

pytestmark = pytest.mark.skipif(
    not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()),
    reason="this build of torch lacks MKL or oneDNN",
)


@pytest.mark.parametrize(
    "kernel", [kernels.build_packed_mkl, kernels.build_packed_onednn, kernels.build_onednn]
)
@pytest.mark.parametrize("has_bias", [True, False])
def test_weight_packed_once_serves_any_row_count(kernel, has_bias):
    torch.manual_seed(0)
    weight, bias = torch.randn(577, 1031).T, torch.randn(1031) if has_bias else None
    product = kernel(weight, bias)
    for row_count in (1, 2, 7, 33, kernels.TYPICAL_ROWS, 700):
        states = torch.randn(1, 577, row_count).transpose(1, 2)
        expected = torch.nn.functional.linear(states, weight, bias)
        torch.testing.assert_close(product(states), expected, atol=1e-3, rtol=1e-4)
