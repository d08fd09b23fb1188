"""Bridge's training loop: its saves, its process groups and its failures."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from core_hooks.api.types import Chunk, Config


def train(
    config: Config, step: Callable[..., Any], callbacks: list[Any], failed: Callable[[BaseException], None]
) -> None:
    """Run Bridge's loop on a resolved config. `failed` is called before Bridge closes the connections,
    which makes the other ranks fail too."""
    pretrain = importlib.import_module("megatron.bridge.training.pretrain")
    clean_up = pretrain._cleanup_after_pretrain_failure

    def report_then_clean_up(*arguments: Any) -> None:
        if (error := sys.exception()) and not isinstance(error, SystemExit | KeyboardInterrupt):
            failed(error)
        clean_up(*arguments)

    skip_compiling_helpers()
    with (
        mock.patch.object(pretrain, "runtime_config_update", lambda config: None),
        mock.patch.object(pretrain, "_cleanup_after_pretrain_failure", report_then_clean_up),
    ):
        pretrain.pretrain(config, step, callbacks=callbacks)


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


def groups_of_a_step(chunk: Chunk, optimizer: Any) -> list[Any]:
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

    counts: dict[str, int] = {}
    for group in list(_world.pg_map):
        with contextlib.suppress(RuntimeError):  # a backend that keeps no count
            counts[group.group_name] = group._get_sequence_number_for_group()
    return counts


def set_allocator(settings: str) -> None:
    import torch

    (getattr(torch._C, "_accelerator_setAllocatorSettings", None) or torch.cuda.memory._set_allocator_settings)(
        settings
    )


def before_training(function: Callable[[Any], None]) -> None:
    """Call `function` on the optimizer of the next run in this process, once its checkpoint is loaded."""
    pretrain = importlib.import_module("megatron.bridge.training.pretrain")
    stock = pretrain.train

    def once(step: Any, model: Any, optimizer: Any, *rest: Any, **options: Any) -> Any:
        patch.stop()
        function(optimizer)
        return stock(step, model, optimizer, *rest, **options)

    (patch := mock.patch.object(pretrain, "train", once)).start()


def skip_compiling_helpers() -> None:
    """Bridge runs a `make` for which its wheel has no Makefile."""
    mock.patch("megatron.bridge.training.initialize.compile_helpers", lambda: None).start()
