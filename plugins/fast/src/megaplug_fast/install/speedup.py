"""The `install`, `kernels` and `notices` of a speedup that fuses one kind of branch. `target` names its `Branch`."""

import pkgutil
from collections.abc import Collection

from core_hooks import Chunk
from megaplug_fast import upstream
from megaplug_fast.branches import mamba
from megaplug_fast.branches.base import Branch
from megaplug_fast.install import first_run, gpt, hybrid
from megaplug_fast.install.forward import FusedForward
from megaplug_fast.install.site import Site
from megaplug_fast.speedups.layer import is_recomputed


def install(speedup: str, target: str, recomputed_by: Collection[str], chunk: Chunk) -> None:
    """Selective recompute of any of `recomputed_by` covers the whole branch."""
    upstream.check()
    branch_class = pkgutil.resolve_name(target)
    for site in _sites(chunk, branch_class):
        forward = FusedForward(speedup, branch_class, site, chunk, is_recomputed(site.layer.config, recomputed_by))
        site.method.replace(forward, on=site.layer)


def kernels(target: str, chunk: Chunk) -> list[str]:
    return sorted({name for site in _sites(chunk, pkgutil.resolve_name(target)) for name in site.installed.kernels})


def scan_kernels(chunk: Chunk) -> list[str]:
    """`fused_scan` runs only inside a fused Mamba branch, and is turned off with it."""
    has_run = any(site.installed.has_run for site in _sites(chunk, mamba.Mamba))
    return mamba.scan_kernels(chunk) if has_run else []


def notices(speedup: str, target: str, chunk: Chunk) -> list[str]:
    branch_class = pkgutil.resolve_name(target)
    modules = [getattr(layer, branch_class.attribute, None) for layer in upstream.gpt_layers(chunk)]
    of_this_kind = [module for module in modules if type(module).__name__ in branch_class.class_names]
    if any(map(upstream.has_post_norm_before_adapter, of_this_kind)):
        return [f"Running without {speedup}: this run began without the correction of its post-norms."]
    verdicts = {site.installed.verdict for site in _sites(chunk, branch_class)}
    return [line for verdict in verdicts if verdict and (line := first_run.notice(speedup, verdict))]


def _sites(chunk: Chunk, branch_class: type[Branch]) -> list[Site]:
    attribute = branch_class.attribute
    candidates = [*hybrid.sites(chunk, attribute), *gpt.sites(chunk, attribute)]
    return [site for site in candidates if branch_class.can_replace(getattr(site.layer, attribute, None))]
