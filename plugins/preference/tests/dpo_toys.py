"""Toys in transformers, trained by trl and by us. Runs where Bridge is imported, and is our run's plugin too."""

import json
import os
import shutil
from importlib.resources import files
from pathlib import Path

from core_hooks import Callback, CallbackProvider, hookimpl

RATE = 1e-3
# With the usual line break after a turn, trl would score one token more than the model ever generates.
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\\n' + m['content'] + '<|im_end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def toy_config(family):
    import transformers

    from megaplug_nemotron.model import hf_config
    from megaplug_qwen35.model import text_config

    if family == "qwen":
        return text_config("qwen35_tiny", num_hidden_layers=2, full_attention_interval=2, dtype="float32")
    if family == "nemotron":
        return hf_config("nemotron_3_nano_tiny", hybrid_override_pattern="ME*", dtype="float32")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaConfig(vocab_size=384, **sizes)


def save_toy(family, folder):
    """Every weight is large enough to matter, since the usual ones hide a lost boundary."""
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(toy_config(family), dtype=torch.float32)
    for name, weight in model.state_dict().items():
        if name.endswith(("A_log", "dt_bias")):
            weight.uniform_(-2, 0)  # a slow decay, so that a state would reach the next sample
        else:
            weight.add_(torch.randn_like(weight) * 0.08)
    shutil.copytree(files("megaplug_qwen35") / "sample/tokenizer", folder)
    settings = Path(folder, "tokenizer_config.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"chat_template": TEMPLATE}))
    model.save_pretrained(folder)


def train_with_trl(family, folder, pairs, steps, micro_batch, settings):
    """Plain gradient descent on all the pairs at once, each sample in a padded row. Returns trl's log of each step."""
    import torch
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    save_toy(family, start := f"{folder}/start")
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    chats = [{key: [{"role": roles[key], "content": text}] for key, text in pair.items()} for pair in pairs]
    policy, reference = (AutoModelForCausalLM.from_pretrained(start, experts_implementation="eager") for _ in range(2))
    config = DPOConfig(
        output_dir=f"{folder}/trl",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=len(pairs) // micro_batch,
        max_steps=steps,
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=1e9,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        **settings,
    )
    tokenizer = AutoTokenizer.from_pretrained(start)
    trainer = DPOTrainer(policy, reference, config, train_dataset=Dataset.from_list(chats), processing_class=tokenizer)
    with torch.enable_grad():
        trainer.train()
    policy.save_pretrained(f"{folder}/trl")
    return trainer.state.log_history[:steps]


class KeepWeights(Callback):
    """Under transformers' names, without the cost of an export."""

    def on_step(self, run):
        if run.step == run.config.train.train_iters:
            from megatron.bridge import AutoBridge
            from safetensors.numpy import save_file

            bridge = AutoBridge.from_hf_pretrained(os.fspath(run.config.checkpoint.pretrained_checkpoint))
            weights = bridge.export_hf_weights(list(run.model), cpu=True, show_progress=False)
            weights = {name: weight.detach().contiguous().numpy() for name, weight in weights}
            if run.rank == 0:
                save_file(weights, run.folder / "model.safetensors")


@hookimpl
def megaplug_callbacks():
    yield CallbackProvider(name="keep_weights", build=KeepWeights)


def beside_bridge(sft_weight):
    """Our loss and its gradient on packed samples, and Bridge's on the same in rows of their own."""
    import torch
    from megatron.bridge.training.dpo import DPOLossConfig, dpo_loss

    from megaplug_preference.settings import Dpo

    torch.manual_seed(0)
    places = torch.arange(12)
    mask = ((places >= torch.randint(1, 4, (6, 1))) & (places < torch.randint(5, 12, (6, 1)))).float()
    policy, reference = (-5 * torch.rand(2, 6, 12) * mask).unbind()
    rows = {"loss_mask": mask, "pair_id": torch.arange(6) // 2, "loss_multiplier": torch.ones(6)}
    settings = DPOLossConfig(0.3, sft_loss_weight=sft_weight, sft_average_log_probs=True)
    theirs, _, _ = dpo_loss(settings, rows | {"ref_logprob_sum": reference.sum(1)}, -policy.requires_grad_())

    def packed(values):
        """With a sample of padding between two pairs, as merged rows have, and one at the end."""
        blank = torch.zeros(1, 12)
        return torch.cat([values[:2], blank, values[2:], blank]).view(1, -1)

    batch = {"loss_mask": packed(mask), "reference_log_probs": packed(reference)}
    batch["sample_ids"] = torch.arange(8).repeat_interleave(12)[None]
    ours = Dpo(beta=0.3, sft_weight=sft_weight)(batch, packed(policy * mask))[0] / 2
    return [[float(loss), *torch.autograd.grad(loss, policy)[0].flatten().tolist()] for loss in (ours, theirs)]
