"""megaplug's host. The names in `__all__` are the public API; everything else may change."""

from core_hooks.api.batch import (
    Head,
    Merge,
    MicroBatch,
    ModelInputs,
    Rows,
    SoftmaxKernels,
    Stages,
    context_parallel_order,
)
from core_hooks.api.callback import HOST_METRICS, Callback, Run, RunParts
from core_hooks.api.compile_job import CompileJob
from core_hooks.api.config import is_packed
from core_hooks.api.environment import Environment
from core_hooks.api.errors import AllRanksError, MegaplugError, suggest
from core_hooks.api.footprint import Footprint
from core_hooks.api.generator import Answer, AnswerScores, Engine, EngineMemory, Generator, Sampling, Workload
from core_hooks.api.head import HeadRows, TrainedRows, head_rows
from core_hooks.api.hooks import hookimpl
from core_hooks.api.layout import Parallel, Rule
from core_hooks.api.lazy import lazy
from core_hooks.api.lock import file_lock
from core_hooks.api.machine import Hardware, Machine
from core_hooks.api.mixer import Mixer
from core_hooks.api.objective import HeadOptions, Objective
from core_hooks.api.outputs import without_outputs
from core_hooks.api.records import (
    AttentionBackend,
    CallbackProvider,
    Command,
    DatasetSource,
    Dispatcher,
    FoundData,
    Gpu,
    ModelProvider,
    Platform,
    PreparedData,
    Recipe,
    Speedup,
    WeightFormat,
)
from core_hooks.api.reward import ChosenReward, Reward
from core_hooks.api.seams import Seam, require_seams
from core_hooks.api.streams import printing_to_stderr
from core_hooks.api.types import Chunk, Config, ModelConfig
from core_hooks.api.work import Work
from core_hooks.stack.cpu_memory import cpu_memory_bytes
from core_hooks.stack.probe import this_machine
from core_hooks.upstream.code_caches import own_cache_folder
from core_hooks.upstream.text_only import allow_text_only
from core_hooks.version import HOOK_VERSION, __version__

__all__ = [
    "HOOK_VERSION",
    "HOST_METRICS",
    "AllRanksError",
    "Answer",
    "AnswerScores",
    "AttentionBackend",
    "Callback",
    "CallbackProvider",
    "ChosenReward",
    "Chunk",
    "Command",
    "CompileJob",
    "Config",
    "DatasetSource",
    "Dispatcher",
    "Engine",
    "EngineMemory",
    "Environment",
    "Footprint",
    "FoundData",
    "Generator",
    "Gpu",
    "Hardware",
    "Head",
    "HeadOptions",
    "HeadRows",
    "Machine",
    "MegaplugError",
    "Merge",
    "MicroBatch",
    "Mixer",
    "ModelConfig",
    "ModelInputs",
    "ModelProvider",
    "Objective",
    "Parallel",
    "Platform",
    "PreparedData",
    "Recipe",
    "Reward",
    "Rows",
    "Rule",
    "Run",
    "RunParts",
    "Sampling",
    "Seam",
    "SoftmaxKernels",
    "Speedup",
    "Stages",
    "TrainedRows",
    "WeightFormat",
    "Work",
    "Workload",
    "__version__",
    "allow_text_only",
    "context_parallel_order",
    "cpu_memory_bytes",
    "file_lock",
    "head_rows",
    "hookimpl",
    "is_packed",
    "lazy",
    "own_cache_folder",
    "printing_to_stderr",
    "require_seams",
    "suggest",
    "this_machine",
    "without_outputs",
]
