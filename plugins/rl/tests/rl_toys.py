"""Toy models in transformers' folders. These functions run where Bridge is imported."""

import json
import shutil
from importlib.resources import files
from pathlib import Path

TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\\n' + m['content'] + '<|im_end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def toy_config(family):
    import transformers

    from megaplug_nemotron.model import hf_config
    from megaplug_qwen35.model import text_config

    if family == "qwen35":
        return text_config("qwen35_tiny_moe", num_hidden_layers=2, full_attention_interval=2, dtype="float32")
    if family == "nemotron":
        return hf_config("nemotron_3_nano_tiny", hybrid_override_pattern="ME*E", dtype="float32")
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    sizes = {"vocab_size": 384, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    return transformers.Qwen3Config(tie_word_embeddings=True, **heads, **sizes)


def save_toy(family, folder, seed=0):
    """Every weight is large enough to matter. An eighth of the tokens end an answer, so that lengths vary."""
    import torch
    import transformers

    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(toy_config(family), dtype=torch.float32)
    for name, weight in model.state_dict().items():
        if name.endswith(("A_log", "dt_bias")):
            weight.uniform_(-2, 0)  # With a slow decay, a state would reach the next sample.
        else:
            weight.add_(torch.randn_like(weight) * 0.08)
    _save(model, folder, end_tokens=range(200, 248))


def wide_config(family):
    import transformers

    from megaplug_nemotron.model import hf_config
    from megaplug_qwen35.model import text_config

    if family == "qwen35":
        layers = {"num_hidden_layers": 2, "full_attention_interval": 2, "mtp_num_hidden_layers": 0}
        return text_config("qwen35_9b", vocab_size=384, hidden_size=512, intermediate_size=1024, **layers)
    if family.endswith("nemotron"):
        latent = {"moe_latent_size": 1024} if family == "latent_nemotron" else {}
        return hf_config(
            "nemotron_3_nano", hybrid_override_pattern="ME*M", vocab_size=384, n_routed_experts=8, **latent
        )
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 128}
    sizes = {"vocab_size": 384, "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2}
    return transformers.Qwen3Config(**heads, **sizes)


def save_wide_toy(family, folder):
    """It is in BF16, and has heads of the real sizes. Each layer adds about as much as the embedding does."""
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(wide_config(family), dtype=torch.bfloat16)
    for name, weight in model.state_dict().items():
        if name.endswith(("A_log", "dt_bias")):
            weight.uniform_(-2, 0)
        elif "embed" in name:
            weight.normal_()
        elif weight.dim() > 1:
            weight.normal_(std=weight.size(-1) ** -0.5)
    _save(model, folder, end_tokens=range(200, 216))


def _save(model, folder, end_tokens):
    shutil.copytree(files("megaplug_qwen35") / "sample/tokenizer", folder)
    settings = Path(folder, "tokenizer_config.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"chat_template": TEMPLATE}))
    model.generation_config.eos_token_id = list(end_tokens)
    model.save_pretrained(folder)


def save_with_new_tokens(folder):
    """The tokenizer has an odd number of tokens, which is more than the model has rows."""
    import transformers

    save_toy("qwen3", folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([*(f"<new{number}>" for number in range(386 - len(tokenizer))), "<calc>"])
    tokenizer.save_pretrained(folder)


def save_with_vision_tower(folder):
    """The text model's tensors are stored under other names, as in Qwen3.5's releases."""
    import transformers

    from megaplug_qwen35.model import text_config

    save_toy("qwen3", folder)
    text = text_config("qwen35_tiny", num_hidden_layers=2, full_attention_interval=2, dtype="float32").to_dict()
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision, tie_word_embeddings=True)
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(folder)


def save_adapter(base, folder):
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"])
    peft.get_peft_model(model, config).save_pretrained(folder)
