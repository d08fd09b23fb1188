"""An engine's BF16 weights keep LoRA's update on average, however small it is."""

import pytest


def kept_shares(stacked):
    """The update is at most an eighth of BF16's step. Merge it with Bridge's own rounding, and without its bias."""
    from types import SimpleNamespace

    import torch
    from megatron.bridge.models.conversion.peft_bridge import AdapterWeight, MegatronPeftBridge

    from core_hooks.upstream.expert_merge import merging_stacked_experts
    from core_hooks.upstream.unbiased_merge import merging_without_bias

    torch.manual_seed(0)
    base = ((1 + torch.rand(256, 256) / 2) * torch.randn(256, 256).sign()).bfloat16()
    lora_a, lora_b = torch.randn(4, 256).sign().bfloat16(), (torch.randn(256, 4).sign() * 2**-12).bfloat16()
    update = lora_b.float() @ lora_a.float()
    adapters = [AdapterWeight("mlp.linear_fc2", None, 4, 4, *(SimpleNamespace(weight=x) for x in (lora_a, lora_b)))]
    bridge = MegatronPeftBridge()
    bridge._gather_expert_adapter_weight = lambda weight: None  # There is one EP rank.

    def merged():
        weights = {"down_proj.weight": base}
        if stacked:
            task = SimpleNamespace(global_param_name="mlp.experts.linear_fc2.weight0", mapping=None)
            return bridge._merge_grouped_export_adapter_weights(task, weights, adapters, 1)["down_proj.weight"]
        model = SimpleNamespace(config=SimpleNamespace(num_moe_experts=None))
        return bridge._merge_lora_adapter_weights([model], weights, adapters)["down_proj.weight"]

    nearest = merged()
    with merging_stacked_experts(), merging_without_bias():
        first, second = merged(), merged()
    assert first.dtype == torch.bfloat16 and torch.equal(first, second)
    assert torch.equal(first[update == 0], base[update == 0]) and (first - base).abs().max() <= 2**-7
    return [float(((each.float() - base.float()) * update).sum() / update.square().sum()) for each in (nearest, first)]


@pytest.mark.parametrize("stacked", [False, True])
def test_a_small_update_survives_on_average(megaplug, stacked):
    assert megaplug.call(__file__, "kept_shares", stacked=stacked) == [0, pytest.approx(1, abs=0.05)]
