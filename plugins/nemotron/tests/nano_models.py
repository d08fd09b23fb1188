"""Toy Nemotron models, in transformers and in Core. Runs where Bridge is imported."""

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
from torch.distributed.checkpoint import FileSystemReader

from megaplug_nemotron import model as provider
from megaplug_nemotron.mamba import install
from megaplug_nemotron.recipes.workloads import SAMPLE

TINY = "nemotron_3_nano_tiny"


def save(folder, **changes):
    """Write a Hugging Face folder as NVIDIA ships one: a pattern string, and remote code that must not run.

    Every weight is large enough to matter, since the usual ones hide a lost boundary.
    """
    torch.manual_seed(0)
    config = provider.hf_config(TINY, dtype="float32", **changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.state_dict().items():
        if name.endswith("A_log"):
            weight.uniform_(-4, 0)  # a slow decay, so that the state reaches past a chunk
        elif name.endswith("dt_bias"):
            weight.uniform_(-2, 0)
        else:
            weight.add_(torch.randn_like(weight) * (0.3 if "conv" in name else 0.08))
    shutil.copytree(SAMPLE / "tokenizer", folder)
    model.save_pretrained(folder)

    stored = json.loads(Path(folder, "config.json").read_text())
    del stored["layers_block_type"]
    stored["hybrid_override_pattern"] = config.hybrid_override_pattern
    stored["auto_map"] = {"AutoConfig": "remote.NemotronHConfig", "AutoModelForCausalLM": "remote.NemotronHForCausalLM"}
    Path(folder, "config.json").write_text(json.dumps(stored))
    Path(folder, "remote.py").write_text("raise SystemExit('the remote code ran')\n")


def transformers_model(folder):
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return transformers.NemotronHForCausalLM.from_pretrained(folder, **eager)


def core_model(folder, backend="reference"):
    """The plugin's model in FP32, and the bridge that loaded it."""
    if not torch.distributed.is_initialized():
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GLOO_SOCKET_IFNAME="lo")
        torch.distributed.init_process_group("gloo", rank=0, world_size=1)
    config = provider.model_config(TINY, folder)
    config.moe_aux_loss_coeff = 0.0  # transformers' model has no such loss
    config.moe_permute_fusion = False
    install.configure("reference", SimpleNamespace(model=config))
    AutoBridge._get_or_initialize_pg_collection(config.transformer)
    model_parallel_cuda_manual_seed(0)
    bridge = AutoBridge.from_hf_pretrained(folder)
    (model,) = bridge.get_model(config, wrap_with_ddp=False, mixed_precision_wrapper=None)
    install.install(backend, model)
    return model, bridge


def packed_inputs(samples, total_tokens):
    """The forward arguments for one row. A sample may be empty."""
    lengths = [len(sample) for sample in samples]
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    metadata = {"cu_seqlens_q": offsets, "max_seqlen_q": max(lengths), "total_tokens": total_tokens}
    return {
        "input_ids": torch.cat(samples)[None],
        "position_ids": None,
        "attention_mask": None,
        "packed_seq_params": get_packed_seq_params(metadata),
    }


def saved_shapes(checkpoints):
    """The whole shape of each tensor in the last checkpoint."""
    stored = FileSystemReader(max(Path(checkpoints).glob("iter_*"))).read_metadata().state_dict_metadata
    return {name: list(each.size) for name, each in stored.items() if hasattr(each, "size")}
