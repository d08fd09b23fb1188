"""Write LoRA as a PEFT adapter that fits the model as transformers builds it.

PEFT skips what it cannot place with a warning at most, so every tensor is placed here first.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from megatron.bridge.models.conversion.model_bridge import HFWeightTuple
from transformers import AutoModelForCausalLM

from core_hooks.api.errors import MegaplugError
from core_hooks.api.types import Chunk
from core_hooks.verbs.export.architecture import hf_config
from core_hooks.verbs.export.job import on_the_hub

type Pair = tuple[torch.Tensor, torch.Tensor]
"""LoRA's A and B."""

_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(\w+)")


def save_adapter(bridge: Any, chunks: list[Chunk], peft: Any, folder: Path, base: str, text_model: str) -> int:
    """`text_model` is the name that the adapter gives to `model`. Returns the number of tensors."""
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(hf_config(bridge), trust_remote_code=False)
    shapes = {name.removesuffix(".weight"): weight.shape for name, weight in skeleton.named_parameters()}
    factors: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, tensor in bridge.export_adapter_weights(chunks, show_progress=False):
        target, _, factor = name.partition(".lora_")
        if not target.startswith("mtp."):  # transformers builds no multi-token prediction
            factors[target.replace("backbone.", f"{skeleton.base_model_prefix}.", 1)][factor] = tensor
    if odd := [target for target, each in factors.items() if each.keys() != {"A.weight", "B.weight"}]:
        raise _refusal(odd[0])
    pairs = {target: (each["A.weight"], each["B.weight"]) for target, each in factors.items()}

    placed = []
    for target, (a, b) in _stacking_experts(pairs, shapes):
        if shapes.get(target) != (*b.shape[:-1], a.shape[-1]):
            raise _refusal(target)
        owner, _, name = target.rpartition(".")
        if name == "out_proj" and "Mamba" in type(skeleton.get_submodule(owner)).__name__:
            raise MegaplugError(
                "PEFT refuses adapters on Mamba's out_proj, which its fused kernel would bypass. Drop --adapter, to "
                "merge it instead, or train without out_proj in peft.target_modules."
            )
        named = re.sub(r"^model(?=\.)", text_model, target)
        placed += [HFWeightTuple(f"{named}.lora_A.weight", a), HFWeightTuple(f"{named}.lora_B.weight", b)]
    # Bridge refuses a nested base, but these names are already the ones that its loader looks for.
    bridge.text_only = False
    bridge.export_adapter_weights = lambda *model, **options: placed
    bridge.save_hf_adapter(chunks, folder, peft, base, show_progress=False)
    _name_hub_base(folder / "adapter_config.json", base)
    return len(placed)


def _name_hub_base(file: Path, base: str) -> None:
    """A snapshot in the hub's cache goes by its name and revision, so that the adapter works on other machines."""
    if snapshot := on_the_hub(base):
        named = {"base_model_name_or_path": snapshot[0], "revision": snapshot[1]}
        file.write_text(json.dumps(json.loads(file.read_bytes()) | named, indent=2) + "\n")


def _stacking_experts(pairs: dict[str, Pair], shapes: dict[str, Any]) -> Iterator[tuple[str, Pair]]:
    """Bridge names each expert, while transformers holds a layer's experts in one tensor, with gate and up joined."""
    experts: dict[str, dict[int, Pair]] = defaultdict(dict)
    for target, pair in pairs.items():
        if target not in shapes and (found := _EXPERT.fullmatch(target)):
            experts[f"{found[1]}.{found[3]}"][int(found[2])] = pair
        else:
            yield target, pair
    stacked = {
        target: [torch.stack([each[number][factor] for number in sorted(each)]) for factor in range(2)]
        for target, each in experts.items()
    }
    for target, (a, b) in stacked.items():
        layer, _, name = target.rpartition(".")
        gate = stacked.get(f"{layer}.gate_proj")
        if name == "up_proj" and gate:
            if not torch.equal(gate[0], a):
                raise _refusal(target)
            yield f"{layer}.gate_up_proj", (a, torch.cat([gate[1], b], dim=1))
        elif name != "gate_proj" or f"{layer}.up_proj" not in stacked:
            yield target, (a, b)


def _refusal(target: str) -> MegaplugError:
    return MegaplugError(f"PEFT has no place for the adapter of {target}. Drop --adapter, to merge it instead.")
