"""Build a skeleton of the trained model: the whole model on one rank, with no memory behind its weights."""

import os
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from torch.overrides import TorchFunctionMode

from core_hooks.api.errors import MegaplugError
from core_hooks.api.records import AttentionBackend, ModelProvider
from core_hooks.api.types import Chunk
from core_hooks.builtin.huggingface import config_of
from core_hooks.config.defaults import default_config
from core_hooks.launch.loopback import rendezvous_on_loopback
from core_hooks.launch.ranks import local_ranks
from core_hooks.registry.catalog import Catalog
from core_hooks.runs.migrations import first_trainer, predates_model_corrections
from core_hooks.upstream import mends
from core_hooks.upstream.pickles import saved_adapter
from core_hooks.upstream.tree import declared_fields


class MetaMatrices(TorchFunctionMode):
    """In this mode, `torch.empty` puts a tensor of two or more dimensions on the meta device.

    `with torch.device("meta")` would not do, since Megatron's layers pass their device explicitly.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.empty:
            meta_tensor = func(*args, **{**kwargs, "device": "meta"})
            if meta_tensor.ndim > 1:
                return meta_tensor
        if func is torch.Tensor.cuda and args[0].is_meta:
            return args[0]
        return func(*args, **kwargs)


def build(bridge: Any, trained: dict[str, Any], dtype: str, catalog: Catalog, provider: ModelProvider | None) -> Chunk:
    """Build the skeleton. `trained` is the model's section of the run's config, and `dtype` is the export's."""
    config = default_config("sft")
    model = config_of(bridge)
    config.model = model
    # The export runs no fused kernels, so their packages must not be required.
    for name in declared_fields(model):
        if name.endswith("_fusion") and getattr(model, name) is True:
            setattr(model, name, False)
    # If --dtype asks for another type, the model is FP32, so that LoRA is merged before the weights are rounded.
    if dtype != trained["params_dtype"]:
        dtype = "float32"
    model.params_dtype = model.pipeline_dtype = getattr(torch, dtype)
    model.bf16 = dtype == "bfloat16"
    model.fp16 = dtype == "float16"
    model.perform_initialization = False
    # These fields decide which tensors the checkpoint holds.
    for name in ("mtp_num_layers", "mtp_use_repeated_layer", "moe_grouped_gemm"):
        setattr(model, name, trained[name])
    # The last backend of each mixer is its reference, which builds and runs the layer without any package of kernels.
    reference_backends = [
        catalog.find(AttentionBackend, names[-1], f"{kind} attention backend", kind).record
        for kind, names in (provider.attention.items() if provider else ())
        if kind != "softmax"
    ]
    for backend in reference_backends:
        backend.configure(config)

    os.environ.update(*local_ranks(1))
    with rendezvous_on_loopback():
        torch.distributed.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    without_wrappers = {"wrap_with_ddp": False, "mixed_precision_wrapper": None}
    with MetaMatrices():
        if hasattr(model, "provide_distributed_model"):
            model.finalize()
            chunk = model.provide_distributed_model(**without_wrappers)[0]
        else:
            chunk = bridge.get_model(model, load_weights=False, **without_wrappers)[0]
    for backend in reference_backends:
        backend.install(chunk)
    return chunk


def apply_fixes_of_run(chunk: Chunk, manifest: dict[str, Any], saved: dict[str, Any]) -> None:
    """Apply the same fixes of Megatron's model that the run trained with. `saved` is the checkpoint's config."""
    if not predates_model_corrections(manifest):
        mends.mend_model([chunk])
        return
    mends.complete_model([chunk])
    if fault := mends.unmended_fault([chunk], saved_adapter(saved["peft"]) if saved.get("peft") else None):
        raise MegaplugError(
            f"This run began with {first_trainer(manifest)}, which {fault}. Any export would be another "
            "model than the one trained. Train again with a new --out; the checkpoints still load in Bridge."
        )


def make_loadable(chunk: Chunk) -> None:
    """Replace each meta tensor with a placeholder, since a meta tensor cannot be given data. Tied weights stay tied."""
    placeholders: dict[torch.Tensor, torch.Tensor] = {}
    for module in chunk.modules():
        for tensors in (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                if tensor is None or not tensor.is_meta:
                    continue
                if tensor not in placeholders:
                    placeholder = placeholder_like(tensor)
                    if tensors is module._parameters:
                        placeholder = torch.nn.Parameter(placeholder, requires_grad=False)
                    # Megatron describes how a parameter is sharded in attributes of the tensor.
                    vars(placeholder).update(vars(tensor))
                    placeholders[tensor] = placeholder
                tensors[name] = placeholders[tensor]  # type: ignore[assignment]
        # Mamba's context-parallel helper keeps its own references to the mixer's parameters.
        cp_helper = vars(module).get("cp")
        if cp_helper is not None:
            for name, value in list(vars(cp_helper).items()):
                if torch.is_tensor(value) and value in placeholders:
                    vars(cp_helper)[name] = placeholders[value]


def placeholder_like(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor of the same shape and type that takes the memory of a single element."""
    return torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
