"""Call Bridge's `finetune` from your own script, with megaplug's data blend and speedups but without its CLI.

python own_script.py OUT    # This trains a toy model on any machine.
python own_script.py OUT qwen35_text_2b_sft_thd_1gpu_h100_bf16_config chats.jsonl hf_model=Qwen/Qwen3.5-2B
"""

import sys
from importlib.resources import files

from core_hooks.script import apply_speedups, load_recipe
from megaplug_parquet_blend import blend_dataset

SAMPLE = str(files("megaplug_qwen35") / "sample/sums.jsonl")


def main(out: str, recipe: str = "qwen35_tiny_sft_thd_config", data: str = SAMPLE, *overrides: str) -> None:
    # Any ConfigContainer and forward step of your own can stand in for these.
    config, forward_step = load_recipe(recipe, [*overrides, "speedups=none"], out=out)
    config.dataset = blend_dataset(config, raw_train_data_path=data)
    forward_step = apply_speedups(config, forward_step)

    # Import Megatron only after `load_recipe`, which prepares the platform for it.
    from megatron.bridge.training.finetune import finetune
    from megatron.bridge.training.pretrain import pretrain

    # `finetune` refuses to start from random weights.
    train = finetune if config.checkpoint.pretrained_checkpoint else pretrain
    train(config, forward_step)


if __name__ == "__main__":
    main(*sys.argv[1:])
