"""The frozen, named records that hooks declare.

A record holds no torch or Megatron object: its functions, usually made with `lazy`, import those
when a run selects it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from core_hooks.api.batch import Stages
from core_hooks.api.callback import Callback
from core_hooks.api.compile_job import CompileJob
from core_hooks.api.footprint import Footprint
from core_hooks.api.layout import Parallel, Rule
from core_hooks.api.machine import Machine
from core_hooks.api.mixer import Mixer
from core_hooks.api.types import Chunk, Config, ForwardStep, ModelConfig, Optimizer
from core_hooks.api.work import Work

if TYPE_CHECKING:
    from argparse import ArgumentParser, Namespace

    from torch import Tensor


def _nothing(*arguments: Any) -> None:
    return None


@dataclass(frozen=True, kw_only=True)
class Record:
    name: str
    summary: str = ""


@dataclass(frozen=True, kw_only=True)
class Backend(Record):
    """Attention backends, dispatchers, speedups and weight formats all have these fields."""

    unavailable: Callable[[Machine, Config], str | None] = _nothing
    """Return why it cannot run this config on this machine, as "cause; remedy", or None if it can."""

    configure: Callable[[Config], None] = _nothing
    """Set the config fields that it needs. This runs after the user's overrides."""

    install: Callable[[Chunk], None] = _nothing
    """Put it into a built model chunk. This must not add, remove or rename parameters."""

    kernels: Callable[[Chunk], Iterable[str]] | None = None
    """Name the kernels that this model chunk really ran. The manifest records them after the first step."""

    notices: Callable[[Chunk], Iterable[str]] | None = None
    """Give the lines that the user must see about how this chunk ran. They are shown once, after the first step."""

    memory: Callable[[Machine, Config, Footprint], Footprint] | None = None
    """Given a part of the memory estimate as it stands, return it as it is with this component."""

    work: Callable[[Machine, Config, Work], Work] | None = None
    """Do the same for a part of the speed estimate, by which `plan` ranks layouts."""

    compile_jobs: Callable[[Machine, Config, Mapping[str, str]], Iterable[CompileJob]] | None = None
    """Yield the calls that compile its kernels. The third argument has the names of the run's components, by slot."""


@dataclass(frozen=True, kw_only=True)
class AttentionBackend(Backend):
    """A token mixer's kernels, chosen with `attention.KIND=NAME`."""

    kind: str
    """It is a word such as "softmax" or "gdn". A model provider's `attention` names the kinds that its model has."""

    packed: bool = True
    """It is True if the backend keeps the samples of a packed (THD) row apart."""

    context_parallel: bool = True


@dataclass(frozen=True, kw_only=True)
class Dispatcher(Backend):
    """A way to move tokens to their experts, chosen with `dispatcher=NAME`."""

    factory: Callable[..., Any] | None = None
    """Build each MoE layer's dispatcher. It is called as Core's `MoETokenDispatcher` classes are:
    `factory(num_local_experts, local_expert_indices, config=..., pg_collection=...)`."""


@dataclass(frozen=True, kw_only=True)
class Speedup(Backend):
    """A faster way to compute the same thing, chosen with `speedups=[NAME,...]`. It installs after backends."""

    stages: Stages = field(default_factory=Stages)
    """These stages of the training step are replaced. Two speedups of a run cannot replace the same one."""

    wrap_step: Callable[[ForwardStep], ForwardStep] | None = None
    """Given a step like Bridge's `forward_step(state, data_iterator, model, return_schedule_plan)`, return one that
    calls it. It is called for each forward pass, after any rows were merged."""

    install_optimizer: Callable[[Optimizer], None] = _nothing
    """Put it into Core's optimizer, before the first step. This must leave the optimizer's saved state as it is."""

    bypasses: Sequence[str] = ()
    """It may leave these slots' components unused. So it does not run where one of them is chosen by name."""

    needs: Sequence[str] = ()
    """It builds on these speedups, and does not run without them."""

    condition: Callable[[Config], bool] | None = None
    """With this, `auto` takes it only if this returns True, and the estimates say that it pays and fits."""


@dataclass(frozen=True, kw_only=True)
class WeightFormat(Backend):
    """A smaller form for the layers' frozen matrices, chosen with `base_weights=NAME`. It is installed last."""

    store: Callable[["Tensor"], Sequence["Tensor"]]
    """Keep this parameter's values in the format, and return the tensors that hold them. The host then frees the
    parameter, so `install` or a speedup must compute from those. This is called when the parameter is built, and
    again when it is loaded."""

    bytes_per_weight: float

    rounded: Callable[["Tensor"], "Tensor"] | None = None
    """Given some rows of a matrix in FP32, return the values that the format holds of them, in FP32. The run's
    comparison gives transformers these. Without it, the run is unverified."""

    needs: Callable[[Config], Iterable[str]] = lambda config: ()
    """Name the speedups that compute with the format. It does not run without them."""


@dataclass(frozen=True, kw_only=True)
class ModelProvider(Record):
    """An architecture, chosen with `model=NAME`."""

    build: Callable[[str | None], ModelConfig]
    """Return Bridge's model config for the Hugging Face folder at that path. For None, return a built-in one."""

    attention: Mapping[str, Sequence[str]] = field(default_factory=lambda: {"softmax": ("fused", "flash")})
    """For each kind of attention in the model, `auto` tries these backends in order."""

    dispatchers: Sequence[str] = ("alltoall",)
    """If the model has experts, `auto` tries these dispatchers in order."""

    speedups: Sequence[str] = ()
    """`speedups=auto` turns on those of these that can run."""

    shrink: Callable[[Config], None] | None = None
    """Make `config.model` a toy for `rehearse`: every kind of layer stays, and every count still divides
    by the parallel layout. The host sets the vocabulary and the sequence length."""

    hf_config: Callable[[], Any] | None = None
    """Return the transformers config of what `build(None)` gives, to `export` a run that started from no folder."""

    rules: Callable[[Config, Parallel], Iterable[Rule]] = lambda config, parallel: ()
    """Yield the model's own rules for the parallel sizes. The host knows those of Core's layers."""

    mixers: Sequence[Mixer] = ()
    """These describe the model's own kinds of layer. One that has the symbol of Core's GDN or Mamba replaces that."""

    model_types: Sequence[str] = ()
    """`build` takes Hugging Face folders of these `model_type`s. If the recipe's provider does not take the given
    `hf_model`, the host chooses one that does, and prefers one without `hf_config`."""

    defaults: Callable[[Config], None] = _nothing
    """Set what the model needs to run well, such as its tokenizer and its fusions. This runs before the `build`
    of a recipe that is generic, or that was written for a model of other `model_types`."""


@dataclass(frozen=True)
class PreparedData:
    """What a dataset source found on disk."""

    fingerprint: Mapping[str, Any]
    """These JSON values decide which row stands at which index. A resume is refused if one differs,
    and the message quotes its key, so name the keys for people."""

    report: Sequence[str] = ()
    """These lines are shown when the run starts."""

    labels: Mapping[str, str] | None = None
    """The message adds this text to a key of `fingerprint`. It may change between runs, as a file's path does."""

    shares: Mapping[str, Mapping[str, float]] | None = None
    """`report` shows each source's share of the run from this, as in {"a.jsonl": {"rows": 0.75, "tokens": 0.6}}."""

    chat_template: str | None = None
    """This Jinja template rendered the data. `export` gives it to the tokenizer."""

    end_token_ids: Sequence[int] = ()
    """These tokens end the data's documents, as EOS does. An exported model stops generating at them."""

    longest_sample: int | None = None
    """The longest sample has this many tokens. A run is refused if the model has fewer positions."""

    token_ids: Callable[[], Iterable[Any]] | None = None
    """Yield the training data's token ids, as NumPy arrays. LoRA trains the rows of those that the base never saw.
    Without it, the host reads 2,000 samples of the dataset."""


@dataclass(frozen=True, kw_only=True)
class FoundData:
    """What a dataset source makes of the files given to `megaplug train`."""

    kind: str
    """This tells the user what the files hold, as in "conversations"."""

    task: Literal["pretrain", "sft"]
    overrides: Sequence[str]
    """These `key=value` overrides make the task's generic recipe train on the files with this source."""

    holdout: str | None = None
    """The override with this key takes the share of the data to hold out for validation."""

    rate_scale: float = 1.0
    """The recipe's learning rate is multiplied by this."""


@dataclass(frozen=True, kw_only=True)
class DatasetSource(Record):
    """A kind of training data, chosen with `dataset=NAME`."""

    config: Callable[[], Any]
    """Return the default `config.dataset`: one of Bridge's dataset configs, or a `DatasetProvider`
    dataclass, whose `build_datasets` makes the datasets. If it has `epoch_size(config)`,
    the number of samples in one pass, `train.num_epochs` works. `speedups=auto` also tries the names in its
    `auto_speedups`, if it has that attribute."""

    configure: Callable[[Config], None] = _nothing
    """Check the fields and derive the ones that follow from the rest of the config. This reads no file."""

    prepare: Callable[[Config], PreparedData]
    """Check the files against the resolved config, and fill caches. This runs before the ranks start and
    again in every rank, in several processes at once."""

    alternatives: Sequence[str] = ()
    """Each of these fields names the training data. When the user sets one, the recipe's are cleared."""

    extends: Sequence[str] = ()
    """It makes the same kind of rows as these sources, from other files. Setting one of its `alternatives` chooses it
    in their place, and the recipe's other dataset fields stay. A pretraining recipe with no source has "indexed"."""

    sample: Callable[[Config, str, int], None] | None = None
    """`rehearse` calls `sample(config, folder, vocabulary_size)` when no data is named. It points the config at
    generated data, which it may write into `folder`."""

    recognize: Callable[[Sequence[str], Mapping[str, Any]], FoundData | None] | None = None
    """Tell `megaplug train` what these paths hold, from a first look, or return None if they are another source's.
    It also gets the user's `dataset.*` overrides, by field."""

    sample_lengths: Callable[[Config], Mapping[int, int]] | None = None
    """Tell `megaplug train` how many training samples have each number of tokens, whatever the row length.
    The counts may be estimates."""

    preview_lengths: Callable[[Config], Mapping[int, float]] | None = None
    """Tell `megaplug plan` how frequent each length of sequence is, from a look that is quick on data of any size and
    downloads nothing. A document counts as the pieces that the run splits it into. Any other sample that is longer
    than a row keeps its length."""

    read_prompts: Callable[[Sequence[str]], Sequence[Sequence[Mapping[str, Any]]]] | None = None
    """Give `megaplug generate --prompts` the messages of each prompt in these files."""

    callback: Callable[[], Callback] | None = None
    """Return a callback that every run with this source has. It can make each step's rows from the current weights.
    `megaplug train` takes such a source only if it is named."""

    generators: Sequence[str] = ()
    """Its callback generates answers, and `generator=auto` tries these in order."""


@dataclass(frozen=True, kw_only=True)
class Recipe(Record):
    """A whole training configuration."""

    build: Callable[[Config], Config | None]
    """Edit the config that it is given, or return another. That config holds Bridge's defaults for
    `task`, the model and the dataset."""

    profile: Callable[[Config], None] | None = None
    """Fit the config to `hardware`, after `build`. It may change execution and bookkeeping fields, and
    those in `differences`; anything else fails the recipe."""

    differences: Mapping[str, str] = field(default_factory=dict)
    """`profile` changes these convergence fields on purpose. Each maps to the reason."""

    task: Literal["pretrain", "sft", "peft"] = "sft"
    model: str | None = None
    dataset: str | None = None
    aliases: Sequence[str] = ()
    tier: Literal["library", "benchmark"] = "library"

    hardware: str = "cpu"
    """The recipe was written for this hardware, such as "h100:8"."""

    components: Mapping[str, str | Sequence[str]] = field(default_factory=dict)
    """A slot such as "attention.gdn", "dispatcher" or "platform" maps to one name, or to the candidates for `auto`.
    "speedups" maps to "auto", or to the names of all that must run. "objective" and "base_weights" each map to a
    name, and "callbacks" to a list of names."""

    notice: str = ""
    """This is shown whenever the recipe is used."""

    generic: bool = False
    """A generic recipe suits any model. `plan` and `train` use the generic recipe of a task."""


@dataclass(frozen=True, kw_only=True)
class Platform(Record):
    """Where Megatron runs, chosen with `platform=NAME`."""

    device: Literal["cuda", "cpu"]
    """On "cuda", each rank is a new process. On "cpu", the ranks are forked after one import."""

    unavailable: Callable[[Machine], str | None] = _nothing

    activate: Callable[[], None] = _nothing
    """Make Bridge importable and runnable. This runs once in a worker process, before any Megatron import."""

    adapt: Callable[[Config], None] = _nothing
    """Edit the config to run here, or raise `MegaplugError`. The host reports every field it changes."""

    too_large: Callable[[Config, int], str | None] | None = None
    """Given the model's number of parameters, return why it cannot fit here and the remedy, or None if it can."""

    candidates: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each slot, `auto` tries these names after the model's or the recipe's."""

    notes: Sequence[str] = ()
    """These lines say what it replaces beyond config fields. They are shown when a run starts."""


@dataclass(frozen=True, kw_only=True)
class CallbackProvider(Record):
    """Something that follows a run, chosen with `callbacks=[NAME,...]`."""

    build: Callable[[], Callback]
    """If the callback is a dataclass, `callbacks.NAME.FIELD=VALUE` sets its fields."""

    generators: Sequence[str] = ()
    """The callback generates answers, and `generator=auto` tries these in order."""


@dataclass(frozen=True, kw_only=True)
class Gpu(Record):
    """A kind of GPU, for a recipe's `hardware` and for `check --on NAME:COUNT`."""

    capability: tuple[int, int]
    memory_gib: float
    """This is as much of its memory as torch can use."""


@dataclass(frozen=True, kw_only=True)
class Command(Record):
    """A verb of the `megaplug` command."""

    configure: Callable[["ArgumentParser"], None]
    """Add the arguments. This is called only when the verb is used."""

    run: Callable[["Namespace"], int | None]
    """Do the work, and return the exit status."""
