"""FlashQLA's compile jobs cover the kernels that real rows ask for. Nothing is compiled, so this takes seconds."""

from itertools import accumulate

import pytest

pytestmark = pytest.mark.gpu

ROWS = [[256] * 32, [8192], [4096] * 2, [2048] * 4, [1100] * 7, [3000, *[100] * 50], [1025] * 3, [1200], [64]]


@pytest.mark.parametrize("heads", [4, 16, 32])
def test_rows_of_any_lengths_ask_for_no_other_kernel(heads):
    pytest.importorskip("flash_qla")
    import torch
    from flash_qla import chunk_gated_delta_rule

    from megaplug_qwen35.gdn import install, precompile

    def identity(kernel):
        return kernel.func.func_source, kernel.args, sorted(kernel.keywords.items())

    def inputs(lengths):
        whole = precompile._empty_inputs(-(-sum(lengths) // 64), heads, torch.bfloat16)
        return [each[:, : sum(lengths)] for each in whole]

    listed = [identity(each) for each in precompile.kernels_needed(heads, "bfloat16", True, install._can_keep_states())]
    rule = install._DeltaRule("flash_qla", chunk_gated_delta_rule)
    with precompile._recording_kernels() as asked:
        for lengths in ROWS:
            offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
            rule.packed(*inputs(lengths), offsets.cuda(), offsets).sum().backward()
            chunk_gated_delta_rule(*inputs(lengths), cu_seqlens=offsets.cuda())[0].sum().backward()
            with torch.no_grad():
                rule.packed(*inputs(lengths), offsets.cuda(), offsets)
    assert len(asked) > 10
    assert [each for each in asked.values() if identity(each) not in listed] == []
