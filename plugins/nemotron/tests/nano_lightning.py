"""A toy of Nemotron 3.5 Lightning against transformers. Runs where Bridge is imported."""

import nano_models
import torch
from safetensors.torch import load_file, save_file

from megaplug_nemotron.sizes import SIZES


def save(folder):
    """transformers builds no MTP layer, so that gets the weights of the toy's last two layers."""
    nano, lightning = (SIZES[name].fields for name in ("nemotron_3_nano", "nemotron_3_5_lightning"))
    nano_models.save(folder, **{name: value for name, value in lightning.items() if nano.get(name) != value})
    weights = load_file(file := f"{folder}/model.safetensors")
    for inner, layer in enumerate(["backbone.layers.6.", "backbone.layers.7."]):
        own = {name.removeprefix(layer): each for name, each in weights.items() if name.startswith(layer)}
        weights |= {f"mtp.layers.{inner}.{name}": each.clone() for name, each in own.items()}
    weights |= {f"mtp.layers.{name}.weight": torch.ones(64) for name in ("0.enorm", "0.hnorm", "1.final_layernorm")}
    save_file(weights | {"mtp.layers.0.eh_proj.weight": torch.randn(64, 128) / 10}, file, {"format": "pt"})


def compare(folder):
    save(folder)
    (ours, _), theirs = nano_models.core_model(folder), nano_models.transformers_model(folder)
    samples = [torch.randint(384, (length,)) for length in (5, 40)]
    inputs = nano_models.packed_inputs(samples, 45)
    inputs["position_ids"] = torch.cat([torch.arange(len(each)) for each in samples])[None]
    with torch.no_grad():
        expected = torch.cat([theirs(each[None], use_cache=False).logits[0] for each in samples])
        error = (ours(**inputs)[0] - expected).abs().max()
    ours(**inputs, labels=torch.randint(384, (1, 45)), loss_mask=torch.ones(1, 45)).sum().backward()
    gradient = ours.mtp.layers[0].eh_proj.weight.grad.abs().max()
    return {"pattern": ours.hybrid_layer_pattern, "logits": float(error), "mtp gradient": float(gradient)}
