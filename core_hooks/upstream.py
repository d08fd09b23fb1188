"""Everything in the host that reaches into Bridge's, Core's or Transformer Engine's internals."""

import contextlib
import importlib
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

from core_hooks.api.errors import MegaplugError, suggest
from core_hooks.api.machine import Hardware
from core_hooks.api.seams import Seam, require_seams
from core_hooks.api.secrets import without_secrets
from core_hooks.config.tree import is_section, plain

_PACKING_RULES = "_validate_thd_per_token_loss_mode"

SEAMS = (
    Seam("megatron.bridge.training.initialize:compile_helpers", "skipping a `make` that has no Makefile"),
    Seam("megatron.bridge.training.pretrain:runtime_config_update", "training on the config as it was checked"),
    Seam("megatron.bridge.training.pretrain:_cleanup_after_pretrain_failure", "telling which rank failed first"),
    Seam("megatron.bridge.training.train:save_checkpoint_and_time", "marking a checkpoint until it is complete"),
    Seam("megatron.bridge.training.train:checkpoint_and_decide_exit", "saving on a signal, and the best step"),
    Seam("megatron.bridge.training.checkpointing:cleanup_old_non_persistent_checkpoint", "keeping the best step"),
    Seam("megatron.bridge.training.checkpointing:_load_model_weights_from_checkpoint", "exporting"),
    Seam("megatron.core.optimizer.optimizer:get_param_group_identifier_value", "resuming at another learning rate"),
    Seam("megatron.bridge:AutoBridge._model_bridge", "exporting a changed architecture"),
    Seam("megatron.bridge.training.setup:_register_pre_wrap_hook", "installing components in the model"),
    Seam("megatron.bridge.training.setup:_bind_dataset_provider_context", "checking a dataset without a model"),
    Seam("megatron.bridge.training.setup:_validate_and_set_vocab_size", "rehearsing with a toy vocabulary"),
    Seam("megatron.bridge.training.setup:_apply_peft_transformation", "rehearsing every layout on the same adapters"),
    Seam("megatron.bridge.peft.utils:_expert_parallel_replicated_params", "rehearsing with a comparable gradient norm"),
    Seam(f"megatron.bridge.training.config:ConfigContainer.{_PACKING_RULES}", "global-batch packing in a pipeline"),
    Seam("megatron.bridge.training.config:_get_key_config_values", "keeping secrets out of the log"),
    Seam("megatron.bridge.training.mixed_precision:MIXED_PRECISION_RECIPES", "precision recipes by name"),
    Seam("megatron.bridge.training.utils.checkpoint_utils:file_exists", "showing a config without its files"),
    Seam("megatron.bridge.utils.activation_map:str_to_callable", "activation functions by name"),
    Seam("megatron.core.tensor_parallel.layers:_grad_accum_fusion_available", "running without APEX"),
    Seam("megatron.core.transformer.moe.moe_layer:MoELayer", "replacing the token dispatcher"),
    Seam("torch.distributed:ProcessGroup._get_sequence_number_for_group", "naming a rank that is stuck"),
)


def check() -> None:
    require_seams("megaplug", SEAMS)


def is_config(value: Any) -> bool:
    from megatron.bridge.training.config import ConfigContainer

    return isinstance(value, ConfigContainer)


def named_precision(name: str) -> Any:
    from megatron.bridge.training.mixed_precision import MIXED_PRECISION_RECIPES as recipes

    name = name.replace("-", "_")
    if name not in recipes:
        raise MegaplugError(f"mixed_precision={name} is unknown.{suggest(name, recipes)} Known: {', '.join(recipes)}.")
    precision = recipes[name]()
    precision.finalize()
    return precision


def named_function(name: Any) -> Callable[..., Any] | None:
    from megatron.bridge.utils.activation_map import str_to_callable

    try:
        return str_to_callable(name) if isinstance(name, str) else None
    except ValueError:
        return None


def resolve(config: Any) -> None:
    from megatron.bridge.training.config import ConfigContainer, runtime_config_update

    stock = getattr(ConfigContainer, _PACKING_RULES)

    def allowing_a_pipeline(self: Any, feature: str) -> None:
        # Core's scheduler serves every pipeline stage; Bridge only has not lifted its refusal, which comes
        # after its other rules. The rehearsal tests hold this to one process at PP2 and PP4.
        try:
            stock(self, feature)
        except ValueError as error:
            if not (feature == "Global-batch packing" and "support pipeline parallelism" in str(error)):
                raise

    with mock.patch.object(ConfigContainer, _PACKING_RULES, allowing_a_pipeline):
        try:
            runtime_config_update(config)
        except ModuleNotFoundError as error:  # of a logger that is asked for; the message has the remedy
            raise MegaplugError(str(error)) from error


def vocabulary_of(size: int) -> contextlib.AbstractContextManager[Any]:
    """Build the model with `size` tokens, whatever the tokenizer has."""
    return mock.patch("megatron.bridge.training.setup._validate_and_set_vocab_size", lambda **sizes: (size, False))


def build_datasets(config: Any, sizes: list[int]) -> tuple[Any, ...]:
    """The training, validation and test datasets, outside any process group."""
    from megatron.bridge.data.utils import get_dataset_provider
    from megatron.bridge.training.setup import _bind_dataset_provider_context
    from megatron.bridge.training.tokenizers.tokenizer import build_tokenizer

    tokenizer = build_tokenizer(config.tokenizer)
    if hasattr(config.dataset, "tokenizer"):
        config.dataset.tokenizer = tokenizer
    provider = get_dataset_provider(config.dataset)
    return _bind_dataset_provider_context(provider, tokenizer=tokenizer, pg_collection=None)(sizes, config.dataset)


def adapters_from(checkpoint: str) -> contextlib.AbstractContextManager[Any]:
    """Start PEFT from the adapters of that checkpoint, since each layout would draw others.

    Core's gradient norm counts an adapter that experts share once on every expert-parallel rank. Count it once.
    """
    from megatron.bridge.peft import utils
    from megatron.bridge.training.setup import _apply_peft_transformation as adapt

    def adapt_and_load(peft: Any, base: list[Any]) -> list[Any]:
        chunks = adapt(peft, base)
        groups = chunks[0].pg_collection
        utils.load_peft_adapter_checkpoint(chunks, checkpoint, peft, pg_collection=groups)
        for weight in utils._expert_parallel_replicated_params(chunks):
            weight.shared = groups.ep.rank() > 0
        return chunks

    return mock.patch("megatron.bridge.training.setup._apply_peft_transformation", adapt_and_load)


def explain(error: BaseException) -> str:
    """An upstream error's message, or for a bare assertion, its line and the values of the fields in it."""
    if message := " ".join(str(error).split()):
        return message
    line = str(traceback.extract_tb(error.__traceback__)[-1].line)
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    owner, names = frame.f_locals.get("self"), dict.fromkeys(re.findall(r"self\.(\w+)", line))
    values = ", ".join(f"{name}={getattr(owner, name, None)}" for name in names)
    return f"{line} fails with {values}. Change one of those." if values else line


@contextlib.contextmanager
def as_on(hardware: Hardware) -> Iterator[None]:
    """Let validation see `hardware`, and take every checkpoint path to exist."""
    major, minor = hardware.capability or (0, 0)
    card = SimpleNamespace(major=major, minor=minor, name=f"NVIDIA {hardware.name.upper()}")
    with (
        mock.patch("torch.cuda.get_device_properties", lambda *device: card),
        mock.patch("torch.cuda.get_device_capability", lambda *device: (major, minor)),
        mock.patch("megatron.bridge.training.utils.checkpoint_utils.file_exists", lambda path: True),
    ):
        yield


def before_wrapping(config: Any, function: Callable[[list[Any]], None]) -> None:
    """Call `function` on this rank's model chunks once they are built. Checkpoints do not record it."""
    from megatron.bridge.training.setup import _register_pre_wrap_hook

    def hook(chunks: list[Any]) -> list[Any]:
        function(chunks)
        return chunks

    _register_pre_wrap_hook(config.model, hook)


def replace_dispatchers(chunk: Any, factory: Callable[..., Any]) -> None:
    """Core picks the dispatcher from a closed list, so an outside one is assigned afterwards."""
    from megatron.core.transformer.moe.moe_layer import MoELayer

    for layer in chunk.modules():
        if isinstance(layer, MoELayer):
            layer.token_dispatcher = factory(
                layer.num_local_experts,
                layer.local_expert_indices,
                config=layer.config,
                pg_collection=chunk.pg_collection,
            )
            if layer.use_shared_expert and layer.shared_expert_overlap:
                layer.token_dispatcher.set_shared_experts(layer.shared_experts)


def dispatcher_classes(chunk: Any) -> set[str]:
    from megatron.core.transformer.moe.moe_layer import MoELayer

    layers = [layer for layer in chunk.modules() if isinstance(layer, MoELayer)]
    return {type(layer.token_dispatcher).__name__ for layer in layers if layer.token_dispatcher is not None}


def attention_kernels(chunk: Any) -> list[str]:
    """The kernel that Transformer Engine picked for its latest attention call."""
    module = importlib.import_module("transformer_engine.pytorch.attention.dot_product_attention.dot_product_attention")
    picked = module._attention_backends
    names = {
        "use_flash_attention": f"FlashAttention {picked['flash_attention_backend']}",
        "use_fused_attention": "cuDNN fused attention",
        "use_unfused_attention": "Transformer Engine unfused attention",
    }
    return [name for flag, name in names.items() if picked[flag]]


def groups_of_a_step(chunk: Any, optimizer: Any) -> list[Any]:
    """This rank's process groups over which a training step reduces, in the same order on every rank."""
    names = ["dp_cp", "dp", "mp", "pp", "embd"]
    if chunk.config.num_moe_experts:
        names += ["tp_dp_cp", "tp_cp", "expt_dp"]
    groups = [getattr(chunk.pg_collection, name) for name in names]
    groups += [part.get_grad_stats_parallel_group() for part in getattr(optimizer, "chained_optimizers", [optimizer])]
    return [None, *(group for group in groups if hasattr(group, "rank"))]  # a rank outside a group has a number there


def collectives_entered() -> dict[str, int]:
    """By the name of the process group."""
    from torch.distributed.distributed_c10d import _world

    counts = {}
    for group in list(_world.pg_map):
        with contextlib.suppress(RuntimeError):  # a backend that keeps no count
            counts[group.group_name] = group._get_sequence_number_for_group()
    return counts


def set_allocator(settings: str) -> None:
    import torch

    (getattr(torch._C, "_accelerator_setAllocatorSettings", None) or torch.cuda.memory._set_allocator_settings)(
        settings
    )


def supply_missing_apex() -> None:
    """Core's output layer adds its weight gradient into the main one through APEX alone, while Bridge
    turns that fusion on whenever Transformer Engine is there. Do the same product without APEX."""
    import torch
    from megatron.core.tensor_parallel import layers

    if layers._grad_accum_fusion_available:
        return

    def accumulate(inputs: Any, grad_output: Any, main_grad: Any) -> None:
        left, right = grad_output.flatten(0, -2).t(), inputs.flatten(0, -2)
        wider = {} if left.dtype == main_grad.dtype else {"out_dtype": main_grad.dtype}
        torch.addmm(main_grad, left, right, out=main_grad, **wider)

    layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(
        wgrad_gemm_accum_fp32=accumulate, wgrad_gemm_accum_fp16=accumulate
    )
    layers._grad_accum_fusion_available = True


@contextlib.contextmanager
def saving(
    around: Callable[[Any, Callable[[], None]], None], after_step: Callable[[], tuple[bool, bool]], *, prunes: bool
) -> Iterator[None]:
    """Have Bridge's loop save through `around(state, write)`, and ask `after_step` whether to save and to stop.

    Bridge's own signal handler would cost a collective and a wait for the GPU at every step. If the caller
    `prunes`, Bridge no longer deletes all but the `most_recent_k`.
    """
    loop = importlib.import_module("megatron.bridge.training.train")
    checkpointing = importlib.import_module("megatron.bridge.training.checkpointing")
    write, decide = loop.save_checkpoint_and_time, loop.checkpoint_and_decide_exit
    clean_up, lasting = checkpointing.cleanup_old_non_persistent_checkpoint, set()

    def save(state: Any, *arguments: Any, **options: Any) -> None:
        if options.get("non_persistent_ckpt"):
            write(state, *arguments, **options)
        else:
            lasting.add(state.cfg.checkpoint.save)
            around(state, lambda: write(state, *arguments, **options))

    def save_and_decide(state: Any, *arguments: Any, **options: Any) -> bool:
        wanted, stop = after_step()
        if wanted and state.cfg.checkpoint.save:
            save(state, *arguments[:-1], train_data_iterator=arguments[-1], **options)
        return decide(state, *arguments, **options) or stop

    def clean_up_others(folder: str, **options: Any) -> None:
        if not (prunes and folder in lasting):
            clean_up(folder, **options)

    with (
        mock.patch.multiple(loop, save_checkpoint_and_time=save, checkpoint_and_decide_exit=save_and_decide),
        mock.patch.object(checkpointing, "cleanup_old_non_persistent_checkpoint", clean_up_others),
    ):
        yield


@contextlib.contextmanager
def hiding_secrets() -> Iterator[None]:
    """Bridge writes its config into the log and every checkpoint, and sends it to W&B, MLflow and Comet."""
    from megatron.bridge.training import config

    to_dict, logged = config.ConfigContainer.to_dict, config._get_key_config_values

    def hidden_dict(self: Any, **overrides: Any) -> Any:
        return without_secrets(to_dict(self, **overrides))

    def hidden_values(section: Any) -> Any:
        return without_secrets(
            {key: plain(each) if is_section(each) else each for key, each in logged(section).items()}
        )

    with (
        mock.patch.object(config.ConfigContainer, "to_dict", hidden_dict),
        mock.patch.object(config, "_get_key_config_values", hidden_values),
    ):
        yield


def loading_other_rates(saved: dict[str, Any], optimizer: Any) -> contextlib.AbstractContextManager[Any]:
    """Core finds a saved parameter group by its learning rates, and so none once they change. Have it take the
    `saved` optimizer config's rates for the present ones, which Bridge puts in place after loading."""
    from megatron.core.optimizer import optimizer as module

    fields = {"lr": "max_lr", "min_lr": "min_lr", "decoupled_lr": "max_lr", "decoupled_min_lr": "min_lr"}
    rates = {
        (key, saved[name]): getattr(optimizer, name) for name, key in fields.items() if saved.get(name) is not None
    }
    stock = module.get_param_group_identifier_value

    def identify(group: dict[str, Any], key: str) -> Any:
        return rates.get((key, value := stock(group, key)), value)

    return mock.patch.object(module, "get_param_group_identifier_value", identify)


def hf_names(bridge: Any, field: str) -> list[str]:
    """What Hugging Face configs call that field of Bridge's model config."""
    return [theirs for theirs, ours in bridge._model_bridge.CONFIG_MAPPING if ours == field]


def load_weights(chunks: list[Any], checkpoint: str) -> None:
    from megatron.bridge.training.checkpointing import _load_model_weights_from_checkpoint

    _load_model_weights_from_checkpoint(checkpoint, chunks)


def train(config: Any, step: Callable[..., Any], callbacks: list[Any], failed: Callable[[BaseException], None]) -> None:
    """Run Bridge's loop on a resolved config. `failed` is called before Bridge closes the connections,
    which makes the other ranks fail too."""
    pretrain = importlib.import_module("megatron.bridge.training.pretrain")
    clean_up = pretrain._cleanup_after_pretrain_failure

    def report_then_clean_up(*arguments: Any) -> None:
        if (error := sys.exception()) and not isinstance(error, SystemExit | KeyboardInterrupt):
            failed(error)
        clean_up(*arguments)

    with (
        mock.patch("megatron.bridge.training.initialize.compile_helpers", lambda: None),
        mock.patch.object(pretrain, "runtime_config_update", lambda config: None),
        mock.patch.object(pretrain, "_cleanup_after_pretrain_failure", report_then_clean_up),
    ):
        pretrain.pretrain(config, step, callbacks=callbacks)
