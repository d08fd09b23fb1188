"""Tiny Hugging Face models with random weights, none of which needs a GDN or Mamba kernel."""

import torch
import transformers

VOCAB = 128
SHAPE = {"vocab_size": VOCAB, "hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
QWEN35 = {
    **SHAPE,
    "num_hidden_layers": 4,
    "layer_types": ["full_attention"] * 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
}


def hf_config(name):
    return {
        "qwen35": lambda: transformers.Qwen3_5TextConfig(intermediate_size=48, tie_word_embeddings=True, **QWEN35),
        "qwen35_moe": lambda: transformers.Qwen3_5MoeTextConfig(
            num_experts=4, num_experts_per_tok=2, moe_intermediate_size=24, shared_expert_intermediate_size=16, **QWEN35
        ),
        "nemotron": lambda: transformers.NemotronHConfig(
            hybrid_override_pattern="*E*-",
            n_routed_experts=4,
            num_experts_per_tok=2,
            intermediate_size=48,
            moe_intermediate_size=24,
            moe_shared_expert_intermediate_size=16,
            routed_scaling_factor=2.5,
            **SHAPE,
        ),
        "llama": lambda: transformers.LlamaConfig(num_hidden_layers=2, intermediate_size=48, **SHAPE),
        "qwen3": lambda: transformers.Qwen3Config(num_hidden_layers=2, intermediate_size=48, **SHAPE),
    }[name]()


def save(name, folder):
    """Norm weights and router biases are made random too, so that mistaking one shows."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(hf_config(name), dtype=torch.float32)
    for tensor in model.state_dict().values():
        tensor.add_(0.1 * torch.randn_like(tensor))
    model.save_pretrained(folder)
