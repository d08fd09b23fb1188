"""`offload=` moves what full recompute keeps, and a frozen embedding, to the CPU's memory. It changes no result."""

from core_hooks.api.errors import MegaplugError
from core_hooks.api.lazy import lazy
from core_hooks.api.records import Backend, Speedup
from core_hooks.api.types import Chunk, Config
from core_hooks.config.components import Backends, Choice
from core_hooks.registry.catalog import Entry
from core_hooks.registry.discovery import BUILTIN
from core_hooks.request.request import Request

OFFLOAD_SLOT = "offload"
ACTIVATIONS = "activations"
WITH_EMBEDDING = "activations_and_embedding"


def _recompute_fully(config: Config) -> None:
    model = config.model
    if model.recompute_granularity != "full":
        model.recompute_granularity = "full"
        model.recompute_method = model.recompute_method or "uniform"
        model.recompute_num_layers = model.recompute_num_layers or 1


def _install_with_embedding(chunk: Chunk) -> None:
    from core_hooks.upstream import offloading, pinned_embedding

    offloading.install(chunk)
    pinned_embedding.install(chunk)


OFFLOADS = {
    ACTIVATIONS: Backend(
        name=ACTIVATIONS,
        summary="The inputs of recomputed layers wait in pinned CPU memory",
        configure=_recompute_fully,
        install=lazy("core_hooks.upstream.offloading:install"),
    ),
    WITH_EMBEDDING: Backend(
        name=WITH_EMBEDDING,
        summary="The inputs of recomputed layers, and LoRA's frozen embedding, lie in pinned CPU memory",
        configure=_recompute_fully,
        install=_install_with_embedding,
    ),
}


def require_known_offload(name: str | None) -> None:
    if name not in (None, "none", *OFFLOADS):
        raise MegaplugError(f"{OFFLOAD_SLOT}={name} is unknown. Give {', '.join(OFFLOADS)} or none.")


def offloads_embedding(backends: Backends) -> bool:
    return OFFLOAD_SLOT in backends and backends[OFFLOAD_SLOT].record.name == WITH_EMBEDDING


def possible_offloads(config: Config) -> list[str]:
    """List the offloads that suit this model and what it trains. Each moves more than the one before."""
    return [ACTIVATIONS] if _why_embedding_stays(config) else [ACTIVATIONS, WITH_EMBEDDING]


def _why_embedding_stays(config: Config) -> str | None:
    if config.peft is None:
        return "this run trains the embedding"
    if config.model.share_embeddings_and_output_weights:
        return "this model's embedding is its output layer too, which every step reads whole"
    for field in ("use_cpu_initialization", "init_model_with_meta_device"):
        if getattr(config.model, field):
            return f"model.{field} would put the embedding back on the GPU"
    return None


def choose_offload(request: Request, config: Config, name: str | None, chosen: Backends) -> Backends:
    """Return the offload of that name under its slot, or nothing for "none" and None. Raise if it cannot run."""
    require_known_offload(name)
    if name not in OFFLOADS:
        return {}
    if name == WITH_EMBEDDING and (reason := _why_embedding_stays(config)):
        raise MegaplugError(f"{OFFLOAD_SLOT}={name} cannot run: {reason}. Use {OFFLOAD_SLOT}={ACTIVATIONS}.")
    if config.model.cuda_graph_impl != "none":
        raise MegaplugError(f"{OFFLOAD_SLOT}={name} does not work with CUDA graphs. Set model.cuda_graph_impl=none.")
    for choice in chosen.values():
        if isinstance(choice.record, Speedup) and OFFLOAD_SLOT in choice.record.bypasses:
            raise MegaplugError(f"{OFFLOAD_SLOT}={name} does not work with the speedup {choice.record.name}. Drop one.")
    for field in ("distribute_saved_activations", "overlap_moe_expert_parallel_comm"):
        if getattr(config.model, field):
            raise MegaplugError(f"{OFFLOAD_SLOT}={name} does not work with model.{field}. Turn that off.")
    host = next(plugin for plugin in request.catalog.plugins if plugin.name == BUILTIN)
    return {OFFLOAD_SLOT: Choice(Entry(OFFLOADS[name], host), "named by the user")}
