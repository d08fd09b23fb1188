"""Hugging Face configs of the families whose layers differ from Llama's, at public sizes and as toys."""

from functools import partial

import transformers

_ARCHITECTURES = {
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "glm4_moe_lite": "Glm4MoeLiteForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
    "gemma4_text": "Gemma4ForCausalLM",
    "gpt_oss": "GptOssForCausalLM",
}


def config(model_type, **fields):
    architectures = [_ARCHITECTURES[model_type]]
    return transformers.AutoConfig.for_model(model_type, architectures=architectures, dtype="bfloat16", **fields)


def sizes(hidden, layers, heads, kv_heads, mlp):
    names = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "intermediate_size")
    return dict(zip(names, (hidden, layers, heads, kv_heads, mlp), strict=True))


_TOY = {"vocab_size": 128, **sizes(192, 4, 8, 2, 320)}
_LATENT = _TOY | {"num_key_value_heads": 8, "q_lora_rank": 96, "kv_lora_rank": 64, "moe_intermediate_size": 80}
_LATENT |= {"qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "n_routed_experts": 4, "num_experts_per_tok": 2}
_DEEPSEEK = _LATENT | {"v_head_dim": 16, "first_k_dense_replace": 1, "n_group": 2, "topk_group": 1}
_GEMMA = _TOY | {"head_dim": 16, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2}
_SMALL_GEMMA4 = {"final_logit_softcapping": 30.0, "use_double_wide_mlp": True}
_LARGE_GEMMA4 = {"final_logit_softcapping": 30.0, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
_GEMMA4 = _GEMMA | _LARGE_GEMMA4 | {"num_global_key_value_heads": 1, "global_head_dim": 32}
_PER_LAYER = {"hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": 128, "num_kv_shared_layers": 2}
_E2B_LAYERS = {"layer_types": (4 * ["sliding_attention"] + ["full_attention"]) * 7, "num_kv_shared_layers": 20}


def _gemma4_experts(experts, top_k, width):
    return {"enable_moe_block": True, "num_experts": experts, "top_k_experts": top_k, "moe_intermediate_size": width}


_FIELDS = {
    "deepseek": ("deepseek_v3", _DEEPSEEK),
    "deepseek_plain_query": ("deepseek_v3", _DEEPSEEK | {"q_lora_rank": None}),
    "glm47": ("glm4_moe_lite", _LATENT | {"v_head_dim": 32}),
    "gpt_oss": ("gpt_oss", _TOY | {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "gemma3": ("gemma3_text", _GEMMA),
    "gemma4_small": ("gemma4_text", _GEMMA | _SMALL_GEMMA4 | _PER_LAYER | {"global_head_dim": 32}),
    "gemma4": ("gemma4_text", _GEMMA4),
    "gemma4_wide_heads": ("gemma4_text", _GEMMA4 | {"global_head_dim": 272, "num_attention_heads": 16}),
    "gemma4_moe": ("gemma4_text", _GEMMA4 | _gemma4_experts(4, 2, 80)),
    "deepseek_v3_671b": ("deepseek_v3", {}),
    "glm47_flash": ("glm4_moe_lite", {}),
    "gpt_oss_20b": ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}),
    "gemma3_12b": ("gemma3_text", sizes(3840, 48, 16, 8, 15360) | {"sliding_window": 1024}),
    "gemma4_e2b": ("gemma4_text", sizes(1536, 35, 8, 1, 6144) | _SMALL_GEMMA4 | _E2B_LAYERS),
    "gemma4_31b": ("gemma4_text", sizes(5376, 60, 32, 16, 21504) | _LARGE_GEMMA4 | {"num_global_key_value_heads": 4}),
    "gemma4_26b_a4b": (
        "gemma4_text",
        sizes(2816, 30, 16, 8, 2112) | _LARGE_GEMMA4 | _gemma4_experts(128, 8, 704) | {"num_global_key_value_heads": 2},
    ),
}
FAMILIES = {name: partial(config, model_type, **fields) for name, (model_type, fields) in _FIELDS.items()}
