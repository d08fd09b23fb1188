"""The `install` and `kernels` of a speedup that fuses one kind of branch. `target` names its `Branch` class."""

import pkgutil
from collections.abc import Collection

from core_hooks import Chunk
from megaplug_fast import upstream
from megaplug_fast.branches.base import Branch
from megaplug_fast.install import gpt, hybrid
from megaplug_fast.install.forward import FusedForward
from megaplug_fast.install.site import Site
from megaplug_fast.speedups.layer import is_recomputed


def install(target: str, recomputed_by: Collection[str], chunk: Chunk) -> None:
    """Selective recompute of any of `recomputed_by` covers the whole branch."""
    upstream.check()
    branch_class = pkgutil.resolve_name(target)
    for site in _sites(chunk, branch_class):
        forward = FusedForward(branch_class, site, chunk, is_recomputed(site.layer.config, recomputed_by))
        site.method.replace(forward, on=site.layer)


def kernels(target: str, chunk: Chunk) -> list[str]:
    names: set[str] = set()
    for site in _sites(chunk, pkgutil.resolve_name(target)):
        if site.installed.has_run:
            names.update(site.installed.kernels)
    return sorted(names)


def _sites(chunk: Chunk, branch_class: type[Branch]) -> list[Site]:
    attribute = branch_class.attribute
    candidates = [*hybrid.sites(chunk, attribute), *gpt.sites(chunk, attribute)]
    return [site for site in candidates if branch_class.can_replace(getattr(site.layer, attribute, None))]
