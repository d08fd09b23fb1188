"""`megaplug export`, in a worker: one process loads the whole model, whatever layout trained it."""

import os
import re
import shutil
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from megatron.bridge.peft.utils import load_peft_adapter_checkpoint
from megatron.bridge.utils.instantiate_utils import instantiate
from megatron.core import parallel_state, tensor_parallel
from safetensors import SafetensorError

from core_hooks import upstream
from core_hooks.api.errors import MegaplugError
from core_hooks.api.records import AttentionBackend, ModelProvider
from core_hooks.config.defaults import default_config
from core_hooks.launch.ranks import local_ranks
from core_hooks.registry.catalog import Catalog
from core_hooks.runs.checkpoints import Checkpoints
from core_hooks.runs.checksums import require_intact
from core_hooks.runs.folder import RunFolder
from core_hooks.upstream.tree import declared
from core_hooks.verbs.export import files
from core_hooks.verbs.export.adapter import save_adapter
from core_hooks.verbs.export.architecture import conform, find_bridge, hf_config
from core_hooks.verbs.export.carried import carry_licence, drop_missing_code
from core_hooks.verbs.export.generation import write_generation_config
from core_hooks.verbs.export.job import ExportJob
from core_hooks.verbs.export.weights import Source, write_shards


def convert(job: ExportJob, catalog: Catalog, folder: Path) -> dict[str, Any]:
    """Write into `folder`, which becomes `job.out` once all has gone well."""
    manifest = RunFolder(Path(job.run)).require_manifest()
    require_intact(Path(job.checkpoint), "Export it with --step {step}.")
    if job.frozen:
        require_intact(Path(job.frozen), "But LoRA adapted the damaged one, so restore that from a copy.")
    saved = Checkpoints.config_in(Path(job.checkpoint))
    tokenizer = files.load_tokenizer(manifest, job.source)
    named = manifest["components"].get("model")
    provider = catalog.find(ModelProvider, named["name"], "model").record if named else None
    bridge = find_bridge(manifest, provider, job.source)
    edits = conform(bridge, manifest, _settled(manifest, saved, job))
    if edits and job.adapter:
        raise MegaplugError(f"The run changed the model's {', '.join(edits)}, which no adapter holds. Drop --adapter.")
    chunks, peft = _load(bridge, job, manifest, saved, catalog, provider)

    kept: list[str] = []
    notes = list(job.notes)
    if job.adapter:
        nested = Source(Path(job.source)).text_model() if job.source else "model"
        text_model = nested if job.adapter == "vllm" else "model"
        count = save_adapter(bridge, chunks, peft, folder, str(job.source), text_model)
        if text_model != nested:
            notes.append("vLLM would ignore this adapter without a word. For vLLM, export with --vllm-adapter.")
    else:
        files.write_config(hf_config(bridge), edits, job.dtype, job.source, folder)
        tensors = ((each[0], each[1]) for each in bridge.export_hf_weights(chunks, cpu=True, show_progress=False))
        if job.dtype != manifest["config"]["model"]["params_dtype"]:
            dtype = getattr(torch, job.dtype)
            tensors = ((name, each.to(dtype) if each.is_floating_point() else each) for name, each in tensors)
        source = Source(Path(job.source)) if job.source else None
        try:
            count = write_shards(source.completing(tensors) if source else tensors, folder)
        except ValueError as error:
            if not (lacking := re.search(r"missing mapped parameter.*? -> (\S+)", str(error), re.DOTALL)):
                raise
            raise MegaplugError(
                f"{job.source} has no {lacking[1]}, so it is another model. Name another --base."
            ) from error
        except SafetensorError as error:
            raise MegaplugError(
                f"Cannot write {job.out} ({error}). Free some space, or choose another --out."
            ) from error
        kept = source.kept if source else []
    if tokenizer:
        tokenizer.save_pretrained(folder)
        notes += write_generation_config(hf_config(bridge), tokenizer, job.source, folder, adapter=bool(job.adapter))
    if job.source:
        notes += carry_licence(job.source, folder)
    notes += drop_missing_code(folder)
    for file in folder.glob("*.safetensors"):  # safetensors lets only the owner read them
        shutil.copymode(folder / ("adapter_config.json" if job.adapter else "config.json"), file)
    return {
        "out": job.out,
        "step": job.step,
        "kind": "adapter" if job.adapter else "merged" if peft else "full",
        "dtype": job.dtype,
        "tensors": count,
        "kept": dict(Counter(".".join(name.split(".")[: 1 + name.startswith("model.")]) for name in kept)),
        "tokenizer": tokenizer is not None,
        "chat_template": bool(tokenizer and tokenizer.chat_template),
        "notes": notes,
    }


def _settled(manifest: dict[str, Any], saved: dict[str, Any], job: ExportJob) -> dict[str, Any]:
    """Bridge sizes the vocabulary only when it has the tokenizer. Its padding took part in every softmax."""
    model = manifest["config"]["model"]
    size = saved["model"].get("vocab_size", model["vocab_size"])
    if saved["model"].get("should_pad_vocab") and not job.source:
        size += -size % (model["make_vocab_size_divisible_by"] * model["tensor_model_parallel_size"])
    # A source's multi-token prediction layers are carried over even if the run left them out.
    return {"vocab_size": size} | ({} if job.source else {"mtp_num_layers": model["mtp_num_layers"]})


def _load(
    bridge: Any,
    job: ExportJob,
    manifest: dict[str, Any],
    saved: dict[str, Any],
    catalog: Catalog,
    provider: ModelProvider | None,
) -> tuple[list[Any], Any]:
    config, trained = default_config("sft"), manifest["config"]["model"]
    model = config.model = bridge.get_model_config()
    for name in declared(model):
        if name.endswith("_fusion") and getattr(model, name) is True:  # no kernel runs here
            setattr(model, name, False)
    # Never narrower than in training, so that LoRA is merged before any rounding that --dtype asks for.
    dtype = job.dtype if job.dtype == trained["params_dtype"] else "float32"
    model.params_dtype = model.pipeline_dtype = getattr(torch, dtype)
    model.bf16, model.fp16 = dtype == "bfloat16", dtype == "float16"
    model.mtp_num_layers, model.perform_initialization = trained["mtp_num_layers"], False
    model.mtp_use_repeated_layer = trained["mtp_use_repeated_layer"]
    model.moe_grouped_gemm = trained["moe_grouped_gemm"]  # it decides how experts' adapters are laid out
    for kind, names in provider.attention.items() if provider else ():
        if kind != "softmax":  # the last of its backends lets Core build the layer without its kernels' package
            catalog.find(AttentionBackend, names[-1], f"{kind} attention backend", kind).record.configure(config)

    os.environ.update(*local_ranks(1))
    torch.distributed.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    peft = saved.get("peft")
    from_source = bool(peft) and job.frozen is None
    chunks = bridge.get_model(model, load_weights=from_source, wrap_with_ddp=False, mixed_precision_wrapper=None)
    if not from_source:
        upstream.load_weights(chunks, job.frozen or job.checkpoint)
    if peft:
        peft = instantiate(peft)
        chunks = peft(chunks, training=False)
        before = {name: each.clone() for name, each in chunks[0].named_buffers() if name.endswith("expert_bias")}
        load_peft_adapter_checkpoint(chunks, job.checkpoint, peft, fully_parallel_load=False)
        if job.adapter and not all(torch.equal(chunks[0].get_buffer(name), each) for name, each in before.items()):
            raise MegaplugError(
                "Training also moved the routers' expert biases, which a PEFT adapter cannot hold. Drop --adapter, "
                "to merge them too, or train with model.moe_router_bias_update_rate=0."
            )
    return chunks, peft
