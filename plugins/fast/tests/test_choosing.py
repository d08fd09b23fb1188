"""Which speedups a run gets, and what it is told about the others."""

import pytest

TWO_B, NANO = "qwen35_text_2b_sft_thd_1gpu_h100_bf16_config", "nemotron_3_nano_sft_config"
ANYWHERE = {"fused_loss", "host_batch", "short_attention", "fused_adam"}


def speedups(shown):
    return {each["name"] for slot, each in shown["components"].items() if slot.startswith("speedup.")}


def test_the_single_gpu_recipe_has_them_all_and_they_change_no_setting(megaplug):
    fast, stock = megaplug.show(TWO_B), megaplug.show(TWO_B, "speedups=none")
    assert speedups(fast) == {*ANYWHERE, "fused_gdn", "fused_attention", "fused_mlp", "fused_products"}
    assert not speedups(stock)
    assert fast["config"] == stock["config"]


def test_a_validated_recipe_takes_one_override_and_hears_what_its_layout_rules_out(megaplug):
    assert not speedups(megaplug.show(NANO))
    shown = megaplug.show(NANO, "speedups=auto")
    notices = " ".join(shown["notices"])
    assert speedups(shown) == ANYWHERE
    left_out = "fused_products, fused_mamba, fused_attention, fused_experts"
    assert f"{left_out}: it does not support model.tensor_model_parallel_size=4" in notices


def test_a_named_dispatcher_is_blamed_only_when_nothing_else_stands_in_the_way(megaplug):
    words = (NANO, "speedups=auto", "-tp", "1")
    assert "fused_experts: it does not support model.expert_model" in " ".join(megaplug.show(*words)["notices"])
    notices = megaplug.show(*words, "-ep", "1", "dispatcher=alltoall")["notices"]
    assert "fused_experts: it would bypass dispatcher=alltoall" in " ".join(notices)


def test_auto_on_a_recipe_of_bridges_says_where_to_find_the_names(megaplug):
    assert "megaplug list speedups" in megaplug("show", "vanilla_gpt_pretrain_config", "speedups=auto").error()


def test_one_is_left_out_with_another_that_it_needs(megaplug):
    shown = megaplug.show(TWO_B, "model.use_mup=true")
    assert not {"fused_loss", "fused_products"} & speedups(shown) and "fused_mlp" in speedups(shown)
    assert "without fused_products: it needs the speedup fused_loss." in " ".join(shown["notices"])
    assert len(speedups(megaplug.show(TWO_B, "speedups=[fused_products,fused_loss]"))) == 2


def test_the_fused_products_are_for_hopper(megaplug):
    checked = megaplug("check", TWO_B, "--on", "gb200:1", "--json").json()
    assert "speedup.fused_products" not in checked["components"] and "speedup.fused_mlp" in checked["components"]
    assert "Running without fused_products: its tiles are sized for Hopper alone." in checked["notices"]


def test_without_the_plugin_auto_says_so(megaplug):
    shown = megaplug.show(TWO_B, "--disable", "fast")
    assert not speedups(shown) and "no working plugin declares it" in " ".join(shown["notices"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("speedups=fused_los", "Did you mean fused_loss?"),
        ("speedups=fused_los attention.gdn=flashqla", "Did you mean flash_qla?"),
        ("speedups=3", "it takes auto, none or names"),
        ("speedups=[fused_mlp] -cp 2", "fused_mlp, named by the user, cannot run: it does not support model.context"),
        ("speedups=[fused_mlp] model.hidden_dropout=0.1", "it does not support model.hidden_dropout"),
        ("speedups=[fused_experts] model=qwen35_35b_a3b_slice -etp 2", "model.expert_tensor_parallel_size=2"),
        (
            "speedups=[fused_products,fused_mlp]",
            "cannot run: it needs the speedup fused_loss; add that to the list. Or",
        ),
        ("speedups=[fused_experts]", "it needs a hybrid model with MoE layers. Drop it"),
        ("speedups=all", "Or give speedups=auto or speedups=none."),
        ("speedups=[short_attention] attention.softmax=fused", "it would bypass attention.softmax=fused"),
    ],
)
def test_a_named_one_that_cannot_run_is_an_error(megaplug, words, message):
    assert message in megaplug("show", TWO_B, *words.split()).error()
