"""Put a backend's kernels into Core's Mamba layers, and report the ones that ran."""

from functools import partial

from core_hooks import Chunk, Config
from megaplug_nemotron import upstream
from megaplug_nemotron.mamba import reference

_KERNELS = {
    "mamba_ssm": ("causal-conv1d convolution", "mamba-ssm chunked scan", "mamba-ssm group norm"),
    "reference": ("PyTorch convolution", "PyTorch chunked scan", "PyTorch group norm"),
}


def configure(name: str, config: Config) -> None:
    upstream.check()
    config.model.use_mamba_mem_eff_path = True  # Core's other path skips the backend and refuses packed rows
    config.model.mamba_kernel_backend = "triton"
    if name == "reference":
        upstream.build_without_mamba_ssm()


def install(name: str, chunk: Chunk) -> None:
    for layer in upstream.mamba_layers(chunk):
        scan: upstream.Scan
        if name == "reference":
            upstream.use_reference_norm(layer)
            scan = partial(reference.mix, head_size=layer.headdim, chunk_size=layer.chunk_size)
        else:
            scan = upstream.stock_scan(layer)
        upstream.replace_scan(layer, scan, _KERNELS[name])


def kernels(chunk: Chunk) -> list[str]:
    return sorted({name for layer in upstream.mamba_layers(chunk) for name in upstream.kernels_run(layer)})
