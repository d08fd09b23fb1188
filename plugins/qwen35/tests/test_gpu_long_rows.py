"""FlashQLA on a row so long that its chunks' states have more elements than a 32-bit index reaches. It needs 30 GiB."""

from itertools import accumulate

import pytest

pytestmark = pytest.mark.gpu

HEADS = 32
LAST = 4096


@pytest.mark.parametrize("earlier", [[266_240], [2048] * 130], ids=["a split sample", "kept states"])
def test_the_last_sample_gets_what_it_gets_alone(earlier):
    pytest.importorskip("flash_qla")
    import torch
    from flash_qla import chunk_gated_delta_rule

    from megaplug_qwen35.gdn import install

    def results(inputs, lengths):
        *leaves, grad = (each[:, -sum(lengths) :].detach().requires_grad_() for each in inputs)
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        output = install._DeltaRule("flash_qla", chunk_gated_delta_rule).packed(*leaves, offsets.cuda(), offsets)
        return [each[:, -LAST:].float() for each in (output.detach(), *torch.autograd.grad(output, leaves, grad))]

    torch.manual_seed(0)
    shape = (1, sum(earlier) + LAST, HEADS)
    q, k, v, grad = (torch.randn(*shape, 128, device="cuda", dtype=torch.bfloat16).mul_(128**-0.5) for _ in range(4))
    inputs = (q, k, v, torch.rand(shape, device="cuda") * -0.05, torch.rand(shape, device="cuda"), grad)
    found, wanted = results(inputs, [*earlier, LAST]), results(inputs, [LAST])
    errors = [float((ours - alone).norm() / alone.norm()) for ours, alone in zip(found, wanted, strict=True)]
    print(errors)
    assert max(errors) < 0.01, errors
