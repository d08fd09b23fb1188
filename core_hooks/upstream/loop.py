"""Run Bridge's training loop, and hook into its saves and its failures."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

from core_hooks.api.seams import Seam
from core_hooks.api.types import Config
from core_hooks.upstream.groups import sharing_groups_of_one
from core_hooks.upstream.patching import arguments_by_name

_TRAINING = "megatron.bridge.training"
_RESOLVE_CONFIG = Seam(f"{_TRAINING}.pretrain:runtime_config_update", "training on the config as it was checked")
_CLEAN_UP_FAILURE = Seam(f"{_TRAINING}.pretrain:_cleanup_after_pretrain_failure", "telling which rank failed first")
_TRAIN = Seam(f"{_TRAINING}.pretrain:train", "putting speedups into the optimizer")
_COMPILE_HELPERS = Seam(f"{_TRAINING}.initialize:compile_helpers", "skipping a `make` that has no Makefile")
_WARM_UP_FUSIONS = Seam(f"{_TRAINING}.initialize:_warmup_jit_function", "compiling only the fusions that a run uses")
_SAVE = Seam(f"{_TRAINING}.train:save_checkpoint_and_time", "marking a checkpoint until it is complete")
_SAVE_AND_DECIDE_EXIT = Seam(f"{_TRAINING}.train:checkpoint_and_decide_exit", "saving on a signal, and the best step")
_DELETE_OLD = Seam(f"{_TRAINING}.checkpointing:cleanup_old_non_persistent_checkpoint", "keeping the best step")
_GROUP_IDENTIFIER = Seam(
    "megatron.core.optimizer.optimizer:get_param_group_identifier_value", "resuming at another learning rate"
)
_SET_ALLOCATOR = Seam(
    "torch._C:_accelerator_setAllocatorSettings", "configuring the CUDA allocator", check_at_start=False
)
_SET_ALLOCATOR_IN_OLDER_TORCH = Seam(
    "torch.cuda.memory:_set_allocator_settings", "configuring the CUDA allocator", check_at_start=False
)


def train(
    config: Config, step: Callable[..., Any], callbacks: list[Any], failed: Callable[[BaseException], None]
) -> None:
    """Run Bridge's loop on a resolved config.

    `failed` gets an error before Bridge closes the process groups, which makes the other ranks fail too.
    """
    from megatron.bridge.training.pretrain import pretrain

    clean_up = _CLEAN_UP_FAILURE.get()

    @wraps(clean_up)
    def report_then_clean_up(*args: Any, **kwargs: Any) -> None:
        error = sys.exception()
        if error and not isinstance(error, SystemExit | KeyboardInterrupt):
            failed(error)
        clean_up(*args, **kwargs)

    skip_compiling_helpers()
    with (
        _RESOLVE_CONFIG.replaced(lambda *args, **kwargs: None),
        _CLEAN_UP_FAILURE.replaced(report_then_clean_up),
        _skipping_warm_up(config),
        sharing_groups_of_one(),
    ):
        pretrain(config, step, callbacks=callbacks)


def _skipping_warm_up(config: Config) -> contextlib.AbstractContextManager[None]:
    """Skip Bridge's warm-up, which spends seconds compiling two functions that the fused layers never call.

    The warm-up draws random numbers. A run from random weights keeps it, so that its seed gives Bridge's weights.
    """
    if not config.checkpoint.pretrained_checkpoint:
        return contextlib.nullcontext()
    return _WARM_UP_FUSIONS.replaced(lambda *args, **kwargs: None)


@contextlib.contextmanager
def saving(
    around: Callable[[Any, Callable[[], None]], None], after_step: Callable[[], tuple[bool, bool]], *, prunes: bool
) -> Iterator[Callable[[], bool]]:
    """Have Bridge's loop save through `around(state, write)`, and ask `after_step` whether to save and to stop.

    Bridge's own signal handler would cost a collective and a GPU synchronization at every step. If the caller
    `prunes` old checkpoints itself, Bridge no longer deletes all but the `most_recent_k`.

    The yielded function saves between two steps, for a run that is about to fail. It returns whether it has saved,
    which needs one whole pass through the loop.
    """
    original_save = _SAVE.get()
    original_decide = _SAVE_AND_DECIDE_EXIT.get()
    original_delete = _DELETE_OLD.get()
    persistent_folders = set()
    # Bridge's function for saving takes every argument of its function for deciding, under the same name.
    loop_arguments: dict[str, Any] = {}

    @wraps(original_save)
    def save(*args: Any, **kwargs: Any) -> None:
        arguments = arguments_by_name(original_save, args, kwargs)
        if arguments["non_persistent_ckpt"]:
            original_save(*args, **kwargs)
        else:
            state = arguments["state"]
            persistent_folders.add(state.cfg.checkpoint.save)
            around(state, lambda: original_save(*args, **kwargs))

    @wraps(original_decide)
    def save_and_decide_exit(*args: Any, **kwargs: Any) -> bool:
        loop_arguments.update(arguments_by_name(original_decide, args, kwargs))
        should_save, should_stop = after_step()
        if should_save and loop_arguments["state"].cfg.checkpoint.save:
            save(**loop_arguments)
        return original_decide(*args, **kwargs) or should_stop

    def save_before_failing() -> bool:
        state = loop_arguments.get("state")
        if not (state and state.cfg.checkpoint.save):
            return False
        # A save expects this timer to run, and a validation has stopped it.
        timer = state.timers("interval-time")
        timer.reset()
        timer.start()
        flops = state.train_state.floating_point_operations_so_far
        save(**loop_arguments | {"num_floating_point_operations_so_far": flops})
        loop_arguments["checkpoint_manager"].finalize_async_saves(state=state, blocking=True)
        return True

    @wraps(original_delete)
    def delete_unless_pruned(*args: Any, **kwargs: Any) -> None:
        folder = arguments_by_name(original_delete, args, kwargs)["save_dir"]
        if not (prunes and folder in persistent_folders):
            original_delete(*args, **kwargs)

    with (
        _SAVE.replaced(save),
        _SAVE_AND_DECIDE_EXIT.replaced(save_and_decide_exit),
        _DELETE_OLD.replaced(delete_unless_pruned),
    ):
        yield save_before_failing


def allowing_changed_learning_rates(saved: dict[str, Any], optimizer: Any) -> contextlib.AbstractContextManager[None]:
    """Let Core load the state of an optimizer whose `saved` config has other learning rates than `optimizer`.

    Core identifies a saved parameter group by its learning rates, and so finds none once they change. Here each saved
    rate counts as the present one, which Bridge puts in place after loading.
    """
    group_keys = {"lr": "max_lr", "min_lr": "min_lr", "decoupled_lr": "max_lr", "decoupled_min_lr": "min_lr"}
    present_rates = {}
    for field, key in group_keys.items():
        if saved.get(field) is not None:
            present_rates[key, saved[field]] = getattr(optimizer, field)
    original = _GROUP_IDENTIFIER.get()

    @wraps(original)
    def identify(*args: Any, **kwargs: Any) -> Any:
        key = arguments_by_name(original, args, kwargs)["key"]
        value = original(*args, **kwargs)
        return present_rates.get((key, value), value)

    return _GROUP_IDENTIFIER.replaced(identify)


def set_allocator(settings: str) -> None:
    """Apply settings in the form of PYTORCH_CUDA_ALLOC_CONF to an allocator that may be running already."""
    try:
        configure = _SET_ALLOCATOR.get()
    except AttributeError:
        configure = _SET_ALLOCATOR_IN_OLDER_TORCH.get()
    configure(settings)


def before_training(function: Callable[[Any], None]) -> None:
    """Call `function` on the optimizer of the next run in this process, once its checkpoint is loaded."""
    original = _TRAIN.get()

    @wraps(original)
    def call_and_train(*args: Any, **kwargs: Any) -> Any:
        _TRAIN.replace(original)
        function(arguments_by_name(original, args, kwargs)["optimizer"])
        return original(*args, **kwargs)

    _TRAIN.replace(call_and_train)


def skip_compiling_helpers() -> None:
    """Keep Bridge from running `make` for its dataset helpers, since the wheel has no Makefile."""
    _COMPILE_HELPERS.replace(lambda *args, **kwargs: None)
