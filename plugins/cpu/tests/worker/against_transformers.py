"""Run the same weights and rows through Megatron and, one sample at a time, through transformers."""

from itertools import accumulate

import torch
import training
from data import LENGTH, LENGTHS, SLOTS, row
from megatron.bridge import AutoBridge
from megatron.bridge.training.callbacks import Callback
from megatron.core.utils import unwrap_model
from transformers import AutoModelForCausalLM

from megaplug_cpu.engine import attention


class Watch(Callback):
    """Keeps the first step's logits and its gradient's norm, and the weights as Bridge would export them."""

    def __init__(self, folder):
        self.folder, self.result = folder, {"logits": []}

    def on_train_start(self, context):
        exported = AutoBridge.from_hf_pretrained(self.folder).export_hf_weights(context.model, show_progress=False)
        self.result["weights"] = {name: tensor.clone() for name, tensor in exported}
        unwrap_model(context.model[0]).output_layer.register_forward_hook(
            lambda module, inputs, outputs: self.result["logits"].append(outputs[0][:, 0].detach().clone())
        )

    def on_train_step_end(self, context):
        self.result["grad_norm"] = float(context.grad_norm)


def compare(folder, packed, lose_boundaries=False):
    if lose_boundaries:
        attention.segments = lambda cu_seqlens, cu_seqlens_padded: [(0, LENGTH)]
    ours = training.train(Watch(folder), folder=folder, packed=packed, settings={"train.train_iters": 1})

    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", experts_implementation="eager")
    spans = zip(accumulate([0, *SLOTS]), LENGTHS, strict=False) if packed else [(0, LENGTH)]
    samples = [slice(start, start + length) for start, length in spans if length]
    errors, losses = [], []
    for index, logits in enumerate(ours["logits"]):
        batch = row(index, packed)
        for sample in samples:
            theirs = model(batch["tokens"][None, sample], use_cache=False).logits[0]
            errors.append(float((logits[sample] - theirs.detach()).abs().max()))
            losses.append(torch.nn.functional.cross_entropy(theirs, batch["labels"][sample], reduction="none"))
    torch.cat(losses).mean().backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
    stored = AutoBridge.from_hf_pretrained(folder).hf_pretrained.state
    return {
        "logit_error": max(errors),
        "grad_norms": [ours["grad_norm"], float(norm)],
        "lost_in_export": [name for name in stored if not torch.equal(stored[name], ours["weights"][name])],
    }
