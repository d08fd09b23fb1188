"""Hook into the moment at which a run's model can hold its starting weights, on a resume too."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from typing import Any

from core_hooks.api.seams import Seam
from core_hooks.upstream.passes import Passes
from core_hooks.upstream.patching import arguments_by_name, overriding_fields

_TRAINING = "megatron.bridge.training"
_SETUP = Seam(f"{_TRAINING}.pretrain:setup", "running passes on the starting weights before the first step")
_LOAD_CHECKPOINT = Seam(
    f"{_TRAINING}.checkpointing:load_checkpoint", "scoring an objective's reference before a resume loads its step"
)
_LOAD_HF = Seam(f"{_TRAINING}.checkpointing:_load_hf_pretrained_checkpoint", "knowing where the weights came from")

type AtStart = Callable[[Passes, Callable[[], None]], None]
"""A function that takes the model's `Passes`, and a function that loads the starting weights into the model."""


@contextlib.contextmanager
def after_setup(function: AtStart) -> Iterator[None]:
    """Call `function` once the model of a new run is loaded, before Bridge trains or validates."""
    setup = _SETUP.get()

    @wraps(setup)
    def set_up_and_call(*args: Any, **kwargs: Any) -> Any:
        output = setup(*args, **kwargs)
        # The model holds its starting weights already, so there is nothing to load.
        function(Passes(output.state, output.model, output.state.train_state), lambda: None)
        return output

    with _SETUP.replaced(set_up_and_call):
        yield


@contextlib.contextmanager
def before_resuming(function: AtStart, step: int, began_with: Mapping[str, Any] | None) -> Iterator[None]:
    """Call `function` before Bridge loads the checkpoint of `step`.

    `began_with` has the `load`, `finetune` and `ckpt_step` of the checkpoint config that the run first started with.
    """
    from megatron.bridge.training.utils import checkpoint_utils

    load_checkpoint = _LOAD_CHECKPOINT.get()
    finetuned_from = began_with if began_with and began_with["finetune"] else None
    starting_fields = finetuned_from or {"load": None, "finetune": True, "ckpt_step": None}

    @wraps(load_checkpoint)
    def call_and_load(*args: Any, **kwargs: Any) -> Any:
        arguments = arguments_by_name(load_checkpoint, args, kwargs)
        state = arguments["state"]
        model = arguments["model"]
        checkpoint = state.cfg.checkpoint

        def load_starting_weights() -> None:
            # PEFT has loaded its base already, and the same seed has given random weights their first values again.
            if not state.cfg.peft and (finetuned_from or checkpoint.pretrained_checkpoint):
                with overriding_fields(checkpoint, **starting_fields):
                    load_checkpoint(state=state, model=model, optimizer=None, opt_param_scheduler=None)

        folder = checkpoint_utils.get_checkpoint_name(checkpoint.load, step)
        # `checkpoint.load` may name the step's own folder instead of its parent.
        if not checkpoint_utils.file_exists(folder):
            folder = checkpoint.load
        train_state = checkpoint_utils.read_train_state(checkpoint_utils.get_checkpoint_train_state_filename(folder))
        function(Passes(state, model, train_state), load_starting_weights)
        return load_checkpoint(*args, **kwargs)

    with _LOAD_CHECKPOINT.replaced(call_and_load):
        yield


def around_hf_load(
    context: Callable[[], contextlib.AbstractContextManager[None]],
) -> contextlib.AbstractContextManager[None]:
    """Enter `context()` while Bridge fills the model from a Hugging Face folder."""
    load = _LOAD_HF.get()

    @wraps(load)
    def load_in_context(*args: Any, **kwargs: Any) -> Any:
        with context():
            return load(*args, **kwargs)

    return _LOAD_HF.replaced(load_in_context)
