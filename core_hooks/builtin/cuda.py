"""What running on GPUs takes."""

from core_hooks import Machine


def why_not_cuda(machine: Machine) -> str | None:
    if not machine.hardware.is_gpu:
        return "this machine shows no NVIDIA GPU"
    if not machine.has("transformer-engine"):
        return "Transformer Engine is not installed; run `megaplug setup`"
    return None
