"""The place in Megatron's model where a branch is computed."""

from typing import Any, NamedTuple

from core_hooks import Seam


class Site(NamedTuple):
    layer: Any
    method: Seam
    """This method of the layer computes the branch, and is replaced."""
    returns_context: bool
    """This is true where the method returns a cross-attention context beside the hidden states."""
    ends_layer: bool = True
    """This is false where another branch of the same layer reads this one's output."""
    ends_stage: bool = False
    """This is true where the output may go to the next pipeline stage as it is."""

    @property
    def installed(self) -> Any:
        return getattr(self.layer, self.method.target.rpartition(".")[2])
