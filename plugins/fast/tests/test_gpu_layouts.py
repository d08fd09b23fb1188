"""On real NCCL ranks, in BF16, the speedups are as close to FP32 as stock is, in the losses and in every gradient.

One GPU is enough, since the ranks can share it; more are used if they are there. The FP32 reference is stock in the
same layout on CPU ranks.
"""

from statistics import geometric_mean

import pytest
from fast_layouts import (
    ALONE,
    FAMILIES,
    FULL_RECOMPUTE,
    HERE,
    MERGED,
    REAL_HEADS,
    RECIPES,
    SP,
    Layout,
    errors,
    probed_steps,
    require_fused,
    write_inputs,
)

pytestmark = pytest.mark.gpu
ROW = 512
DRAWS = 8
"""Of weights and data. A few tokens make most of the error, so in one draw two equal sides differ by a tenth."""

LAYOUTS = ALONE | RECIPES | FAMILIES | {"Nano LoRA": Layout("nano", 2, 4, f"-ep 2 {MERGED}")}
"""CPU ranks run that last one with Core's flex dispatcher."""

LONG_ROWS = f"{FULL_RECOMPUTE} model.recompute_num_layers=2 offload=activations --plugin {HERE}/fast_tiles.py"
LAYOUTS["MLPs in tiles, offloaded"] = Layout("dense", 1, 1, LONG_ROWS)
LAYOUTS["tiles and offload with CP"] = Layout("moe", 2, 1, f"-cp 2 {LONG_ROWS}")
LAYOUTS["latent experts in tiles, offloaded"] = Layout("super", 1, 1, LONG_ROWS)


def allowance(count):
    """Two errors of the same size differ by chance, and the fewer the numbers the more."""
    return 1.25 + 6 / count**0.5


def with_whole(sizes, tallies):
    parts = [each for key, each in sizes.items() if key not in {*tallies, "losses"}]
    return sizes | {"whole": tuple(sum(each[part] ** 2 for each in parts) ** 0.5 for part in (0, 1))}


@pytest.mark.parametrize("recipe", ["full", "lora"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_as_close_to_fp32_as_stock(megaplug, gpu_megaplug, tmp_path, name, recipe):
    write_inputs(tmp_path, ROW)
    layout = LAYOUTS[name]
    if layout.model in ("nano", "super"):
        layout = layout._replace(words=f"{layout.words} {REAL_HEADS}")
    run = (tmp_path, ROW, recipe, layout)
    exact, _ = probed_steps(DRAWS, megaplug, *run, "probe", "platform=cpu")
    stock, _ = probed_steps(DRAWS, gpu_megaplug, *run, "probe", "--share-gpus")
    fast, manifest = probed_steps(DRAWS, gpu_megaplug, *run, "auto", "--share-gpus")
    require_fused(layout, manifest)
    tallies = {key for rank in exact[0] for key in rank if key.endswith(("tokens_per_expert", "balancing_loss"))}
    fast, stock = ([with_whole(each, tallies) for each in map(errors, side, exact)] for side in (fast, stock))
    ratios = {  # an expert without tokens has no error on either side
        key: geometric_mean((a[key][0] + 1e-30) / (b[key][0] + 1e-30) for a, b in zip(fast, stock, strict=True))
        for key in stock[0].keys() - tallies
    }
    whole = geometric_mean(each["whole"][0] / each["whole"][1] for each in fast)
    print(f"{name}, {recipe}: gradient off by {whole:.2%}; times stock's error: gradient", end=" ")
    print(f"{ratios['whole']:.3f}, losses {ratios['losses']:.3f}, worst parameter {max(ratios.values()):.3f}")
    for each in fast:
        assert not {key: each[key] for key in tallies if not each[key][0] <= 5e-3 * each[key][1]}
        assert each["whole"][0] < 0.05 * each["whole"][1]  # in case stock is wrong
    assert ratios.pop("whole") < 1.05
    assert not {key: ratio for key, ratio in ratios.items() if not ratio <= allowance(stock[0][key][2])}


def test_steps_with_the_distributed_optimizer(gpu_megaplug):
    """Recipes use it, and the cases above cannot. Every step clips."""
    words = f"""qwen35_tiny_sft_thd_config model=moe attention.gdn=reference -tp 2 -cp 2 -ep 2 -etp 1 {SP} --share-gpus
        train.train_iters=4 train.global_batch_size=1 optimizer.clip_grad=0.1 optimizer.adam_eps=1e-5
        checkpoint.save=null --plugin""".split()
    stock, adam, fast = (
        gpu_megaplug.train(*words, HERE / "fast_probe.py", f"speedups={each}")
        for each in ("none", "fused_adam", "-probe")
    )
    print(*(run.column(column) for column in ("loss", "grad_norm") for run in (stock, adam, fast)), sep="\n")
    assert stock.column("loss")[-1] < 0.95 * stock.column("loss")[0] and min(stock.column("grad_norm")) > 0.1
    assert {"speedup.fused_adam", "speedup.fused_experts"} <= set(fast.manifest["components"])
    for run, bound in ((adam, 1e-3), (fast, 1e-2)):
        assert run.column("loss") == pytest.approx(stock.column("loss"), rel=bound)
        assert run.column("grad_norm") == pytest.approx(stock.column("grad_norm"), rel=5 * bound)
