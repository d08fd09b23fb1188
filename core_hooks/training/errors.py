"""Turn the errors that a long run must expect into messages that name the remedy.

Megatron, NCCL and cuBLAS raise these as plain RuntimeErrors and the like, so only their text tells them apart. If
upstream rewords one, the user gets that original error instead.
"""

import os
import re

from torch.distributed.checkpoint.api import CheckpointException

from core_hooks.api.errors import MegaplugError
from core_hooks.check.packed_rows import TRAIN_PADDED
from core_hooks.estimate.components import uses_token_budget
from core_hooks.estimate.memory.estimate import ways_to_save_memory
from core_hooks.plan.plan import Plan
from core_hooks.runs.disk import full_disk_message
from core_hooks.runs.stalls import RESUME
from core_hooks.training.integrity import missing_base_error
from core_hooks.training.saver import Saver
from core_hooks.training.watchdog import Watchdog
from core_hooks.upstream.hf_source import hf_tensor_fault

_NOT_FINITE = re.compile(r"found (?:NaN|Inf) in local (forward loss|grad)")
_OUT_OF_MEMORY = re.compile(
    r"Failed to CUDA calloc|CUDA (error: )?out of memory|Cuda failure.*out of memory|_ALLOC_FAILED"
)
_TIMED_OUT = re.compile(r"timed out|timeout", re.IGNORECASE)
_OTHER_PARALLEL_SIZES = re.compile(r"mismatch after resume \(.* vs (.*) from checkpoint\): not supported")
_NO_PACKED_ROWS = re.compile(
    r"[^.\n]*[Pp]acked sequences? (is |does )?not support[^.\n]*|unexpected keyword argument 'packed_seq_params'"
)
_NOT_INSTALLED = re.compile(r"[\w-]+ is not installed")
_OTHER_MODEL = re.compile(r"([\w.]+) from model not in state dict|Global shape mismatch .* for key ([\w.]+)")


def explain_error(error: BaseException, plan: Plan, saver: Saver, watchdog: Watchdog) -> BaseException:
    """Return a clearer error if the cause is a known one, and otherwise the same error."""
    text = str(error)
    rank = os.environ["RANK"]
    if found := _NOT_FINITE.search(text):
        quantity = "gradient" if found[1] == "grad" else "loss"
        return saver.divergence_error(f"The {quantity} after step {saver.step} is not finite")
    if found := _OUT_OF_MEMORY.search(text):
        estimate = f", where the estimate was {plan.memory['total']:.1f} GiB" if plan.memory else ""
        remedy = ways_to_save_memory(
            plan.config, uses_token_budget(plan.machine, plan.config, plan.components.backends)
        )
        return MegaplugError(
            f"Rank {rank} ran out of GPU memory after step {saver.step}{estimate} ({found[0]}). {remedy}"
        )
    if _TIMED_OUT.search(text) and (stuck := watchdog.stuck()):
        return MegaplugError(f"{stuck.text} Rank {rank} timed out. {RESUME}")
    if message := full_disk_message(plan.config.checkpoint.save, plan.folder.path, error=error):
        return MegaplugError(message)
    if found := _OTHER_PARALLEL_SIZES.search(text):
        # Bridge's message advises a setting that is already the default.
        return MegaplugError(
            f"The checkpoint's optimizer state loads only at its own tensor and pipeline sizes, {found[1]}. Resume "
            "with those, and checkpoint.dist_ckpt_optim_fully_reshardable=true makes later checkpoints load at any."
        )
    if found := _OTHER_MODEL.search(text):
        missing_key, misshapen_key = found.groups()
        cause = f"has no {missing_key}" if missing_key else f"has {misshapen_key} in another shape"
        return MegaplugError(
            f"The checkpoint {cause}, so it is of another model. Use the recipe and the model settings that saved it, "
            "or name another in checkpoint.pretrained_checkpoint or checkpoint.load."
        )
    if found := _NO_PACKED_ROWS.search(text):
        return MegaplugError(f"Megatron cannot run this model on packed rows ({found[0].strip()}). {TRAIN_PADDED}")
    if isinstance(error, ImportError) and (found := _NOT_INSTALLED.search(text)):
        return MegaplugError(
            f"Megatron cannot build this model, because {found[0]}. Install it, or give a model of a family in "
            "docs/models.md. `megaplug doctor` lists the packages."
        )
    if fault := hf_tensor_fault(error):
        return MegaplugError(
            f"{plan.config.checkpoint.pretrained_checkpoint} {fault}, so its weights are not those of the model to "
            "train. Download or save it again, and check its config.json and your model.* overrides."
        )
    if "Unknown checkpoint format" in text and (missing := missing_base_error(plan.config)):
        return missing
    if isinstance(error, CheckpointException):
        # torch derives this class from BaseException, so `except Exception` would miss it.
        return RuntimeError(text).with_traceback(error.__traceback__)
    return error
