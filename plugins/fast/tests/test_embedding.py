"""`fused_loss` gives Core's embedding a backward pass that touches only the tokens' rows."""

import pytest
import torch


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("shape", [(2, 5), (1, 20000)])
def test_the_gradient_is_that_of_torchs_embedding(device, shape):
    from megatron.core.tensor_parallel.layers import EmbeddingWithGradAccumulationFusion

    from megaplug_fast import upstream
    from megaplug_fast.step import loss

    torch.manual_seed(0)
    ids = torch.randint(40, shape, device=device)
    grad = torch.randn(*shape, 8, device=device).bfloat16()
    weight = torch.nn.Parameter(torch.zeros(50, 8, dtype=torch.bfloat16, device=device))
    weight.main_grad = torch.ones(50, 8, device=device)
    plain = weight.detach().double().requires_grad_()
    torch.nn.functional.embedding(ids, plain).backward(grad.double())
    with upstream.EMBEDDING_BACKWARD.replaced(staticmethod(loss._embedding_backward)):
        EmbeddingWithGradAccumulationFusion.apply(ids, weight).backward(grad)
    torch.testing.assert_close(weight.main_grad, 1 + plain.grad.float(), atol=1e-4, rtol=1e-5)
    assert weight.grad_added_to_main_grad
