"""The head's softmax and its hand-written gradient, against autograd in FP64."""

from types import SimpleNamespace

import pytest
import torch

from core_hooks.step import plain_softmax
from core_hooks.step.softmax import SoftmaxSetting, WithGradients, compute_softmax

ONE_RANK = SimpleNamespace(size=lambda: 1, rank=lambda: 0)


@pytest.mark.parametrize("temperature", [1.0, 0.6])
@pytest.mark.parametrize("used", ["entropy", "log_probs", "both"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 2**-8)])
def test_values_and_gradients_equal_autograds(dtype, tolerance, used, temperature):
    """The first token is almost certain of its id. The last two columns are padding, and an id may repeat."""
    torch.manual_seed(0)
    logits = torch.randn(5, 40)
    logits[0, 3] = 6
    logits[:, -2:] = -30_000
    ids = torch.tensor([[3, -1, -1], [7, 7, 0], [1, 2, 37], [-1, -1, -1], [9, -1, 4]])
    logits = logits.to(dtype).requires_grad_()
    exact_logits = logits.detach().double().requires_grad_()

    setting = SoftmaxSetting(temperature, ONE_RANK, plain_softmax)
    ours = WithGradients.apply(logits, ids, compute_softmax(logits, ids, setting), setting)
    whole = (exact_logits / temperature).log_softmax(1)
    exact = (-(whole.exp() * whole).sum(1, keepdim=True), whole.gather(1, ids.clamp(min=0)) * (ids >= 0))
    torch.testing.assert_close(ours, exact, check_dtype=False, rtol=1e-5, atol=1e-6)

    weights = [torch.randn(each.shape) for each in ours]
    chosen = {"entropy": [0], "log_probs": [1], "both": [0, 1]}[used]
    for outputs in (ours, exact):
        sum((outputs[index] * weights[index]).sum() for index in chosen).backward()
    torch.testing.assert_close(logits.grad, exact_logits.grad, check_dtype=False, rtol=tolerance, atol=1e-6)
