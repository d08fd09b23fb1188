"""What a plugin needs to generate answers and score them. The names in `__all__` are public.

Importing this module imports neither torch nor Megatron.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from core_hooks.api.errors import MegaplugError
from core_hooks.api.generator import Generator
from core_hooks.api.reward import ChosenReward
from core_hooks.check.positions import model_positions
from core_hooks.registry.catalog import Catalog
from core_hooks.registry.discovery import discover
from core_hooks.registry.rewards import find_rewards
from core_hooks.request import hub
from core_hooks.runs.folder import RunFolder
from core_hooks.runs.peft_folder import is_peft_folder
from core_hooks.stack.probe import this_machine
from core_hooks.stack.requirements import require_stack
from core_hooks.upstream.code_caches import use_own_code_caches
from core_hooks.verbs.export.record import model_to_use
from core_hooks.verbs.generate import loadable_folder, require_pinned_base
from core_hooks.verbs.train.record import is_exported
from core_hooks.weights.folder import WeightFolder

if TYPE_CHECKING:
    from torch import Tensor

__all__ = [
    "choose_generator",
    "choose_rewards",
    "end_token_ids",
    "find_model",
    "is_peft_folder",
    "model_positions",
    "open_model",
    "store_weights",
    "stored_weights",
    "vllm_config",
    "vllm_weights",
]

_SHARD_BYTES = 5e9

type Files = Sequence[str | Path]


def choose_rewards(specs: Sequence[str], *, disable: Sequence[str] = (), plugins: Files = ()) -> list[ChosenReward]:
    """Return the rewards that `specs` name. Each is written as after `--reward`."""
    return [reward for reward, _ in find_rewards(_catalog(disable, plugins), specs)]


def choose_generator(*names: str, disable: Sequence[str] = (), plugins: Files = ()) -> Generator:
    """Return the first of these generators that can run on this machine, or raise the reason why the last cannot."""
    catalog = _catalog(disable, plugins)
    for name in names:
        generator = catalog.find(Generator, name, "generator").record
        if not (reason := generator.unavailable(this_machine())):
            return generator
    raise MegaplugError(f"The generator {name} cannot run: {reason}.")


@contextlib.contextmanager
def open_model(name: str | Path, *, disable: Sequence[str] = (), plugins: Files = ()) -> Iterator[str]:
    """Yield the Hugging Face folder of a run, an export, an adapter or a hub name.

    A run without a current export is exported to a folder that lasts until the block ends.
    """
    require_stack()
    use_own_code_caches()
    run = RunFolder(Path(name).expanduser())
    with loadable_folder(str(name), run if run.read_manifest() else None, disable, plugins) as folder:
        if is_peft_folder(folder):
            require_pinned_base(Path(folder))
        yield folder


def find_model(name: str, *, weights: bool = True) -> str:
    """Return the folder of a hub name, an export or an exported run. Unlike `open_model`, it can be called in a rank.

    Without `weights`, only a hub model's config and tokenizer are downloaded.
    """
    path = Path(name).expanduser()
    run = RunFolder(path)
    if run.read_manifest():
        if not is_exported(run):
            raise MegaplugError(f"The run {name} has no current export. Export it, and name that folder.")
        path = run.path / "model"
    if is_peft_folder(folder := model_to_use(path)):
        return str(folder)
    source = str(path) if path.exists() else name
    try:
        return hub.fetch(source) if weights else hub.fetch_config(source)
    except MegaplugError as error:
        raise MegaplugError(str(error).replace("hf_model=", "")) from None


def end_token_ids(folder: str, tokenizer: Any) -> list[int]:
    """Return the tokens that end an answer: the chat template's end of turn, EOS, and those that the folder names."""
    from transformers import GenerationConfig, PreTrainedConfig

    from core_hooks.verbs.export.generation import FILE_NAME, end_of_turn

    if Path(folder, FILE_NAME).is_file():
        configured = GenerationConfig.from_pretrained(folder).eos_token_id
    else:
        config, _ = PreTrainedConfig.get_config_dict(folder)
        configured = (config.get("text_config") or config).get("eos_token_id")
    candidates = [
        end_of_turn(tokenizer) if tokenizer.chat_template else None,
        tokenizer.eos_token_id,
        *(configured if isinstance(configured, list) else [configured]),
    ]
    return list(dict.fromkeys(token for token in candidates if token is not None))


def store_weights(weights: Iterable[tuple[str, "Tensor"]], folder: str) -> None:
    """Write the tensors as safetensors shards into an empty folder, from which `stored_weights` reads them."""
    from core_hooks.verbs.export.shards import write_shards

    write_shards(weights, Path(folder), _SHARD_BYTES)
    # The reader looks here for a quantisation, and these weights have none.
    Path(folder, "config.json").write_text('{"format_version": 1}')


def stored_weights(folder: str) -> Iterator[tuple[str, "Tensor"]]:
    """Yield a folder's tensors one at a time, in the form that `Engine.load_weights` takes."""
    weights = WeightFolder(folder)
    return ((name, weights.read(name)) for name in weights.names)


def vllm_config(folder: str) -> dict[str, Any]:
    """Return the config under which vLLM takes the plain weights of the folder's model."""
    from core_hooks.verbs.export.vllm import served_config

    return served_config(Path(folder))


def vllm_weights(folder: str, weights: Iterable[tuple[str, "Tensor"]]) -> Iterable[tuple[str, "Tensor"]]:
    """Give the weights of the folder's text model the names that go with `vllm_config`."""
    from core_hooks.verbs.export.vllm import nest_tensor_names

    return nest_tensor_names(weights) if "text_config" in vllm_config(folder) else weights


def _catalog(disable: Sequence[str], plugins: Files) -> Catalog:
    return Catalog(discover(disable, [str(file) for file in plugins]))
