"""Toy Qwen3.5 models, in transformers and in Core. Runs where Bridge is imported."""

import json
import os
import shutil
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from megatron.bridge import AutoBridge
from megatron.bridge.training.utils.packed_seq_utils import get_packed_seq_params
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from safetensors.torch import save_file

from megaplug_qwen35 import model as provider
from megaplug_qwen35.gdn import install
from megaplug_qwen35.recipes.workloads import SAMPLE

VOCABULARY = 384


def transformers_model(size, **changes):
    """Every weight is random and large enough to matter: the usual ones hide a lost boundary."""
    torch.manual_seed(0)
    config = provider.text_config(size, **changes)
    config.mtp_num_hidden_layers, config.dtype = 0, torch.float32
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):
                weight.uniform_(-5, -1)  # a slow decay, so that the state reaches past a chunk
            else:
                weight.add_(torch.randn_like(weight) * (0.3 if "conv" in name else 0.08))
    return model


def save(size, folder, released=False):
    """Write a Hugging Face folder; `released` nests the text model beside a vision tower, as Qwen ships it."""
    model = transformers_model(size)
    shutil.copytree(SAMPLE / "tokenizer", folder)
    if not released:
        model.save_pretrained(folder)
        return
    tied = model.config.tie_word_embeddings
    weights = {name.replace("model.", "model.language_model.", 1): w.clone() for name, w in model.state_dict().items()}
    if tied:
        del weights["lm_head.weight"]
    save_file({**weights, "model.visual.pos_embed.weight": torch.ones(2, 2)}, f"{folder}/model.safetensors")
    text = {**model.config.to_dict(), "tie_word_embeddings": not tied, "architectures": None}
    config = {
        "model_type": model.config.model_type.removesuffix("_text"),
        "architectures": [type(model).__name__.replace("CausalLM", "ConditionalGeneration")],
        "tie_word_embeddings": tied,
        "text_config": text,
    }
    Path(folder, "config.json").write_text(json.dumps(config))


def core_model(size, folder=None, **fields):
    """The plugin's model with its reference backend, in FP32."""
    if not torch.distributed.is_initialized():
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GLOO_SOCKET_IFNAME="lo")
        torch.distributed.init_process_group("gloo", rank=0, world_size=1)
    config = provider.model_config(size, folder)
    plain = {"params_dtype": torch.float32, "bf16": False, "autocast_dtype": None, "moe_aux_loss_coeff": 0.0}
    unfused = dict.fromkeys(["gradient_accumulation_fusion", "apply_rope_fusion", "moe_permute_fusion"], False)
    for name, value in (plain | unfused | fields).items():
        setattr(config, name, value)
    install.configure("reference", SimpleNamespace(model=config))
    AutoBridge._get_or_initialize_pg_collection(config.transformer)
    model_parallel_cuda_manual_seed(0)
    bridge = AutoBridge.from_hf_pretrained(folder) if folder else AutoBridge.from_hf_config(provider.text_config(size))
    (model,) = bridge.get_model(config, load_weights=bool(folder), wrap_with_ddp=False, mixed_precision_wrapper=None)
    install.install("reference", model)
    return model


def packed_inputs(samples):
    """The forward arguments for one row. A sample may be empty."""
    lengths = [len(sample) for sample in samples]
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    metadata = {"cu_seqlens_q": offsets, "max_seqlen_q": max(lengths), "total_tokens": sum(lengths)}
    return {
        "input_ids": torch.cat(samples)[None],
        "position_ids": torch.cat([torch.arange(length) for length in lengths])[None],
        "attention_mask": None,
        "packed_seq_params": get_packed_seq_params(metadata),
    }


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: weight.grad.clone() for name, weight in model.named_parameters()}


def parameters(size):
    """Of the text model without MTP, as transformers builds it."""
    import transformers

    from megaplug_qwen35.model import text_config

    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(text_config(size)).num_parameters()
