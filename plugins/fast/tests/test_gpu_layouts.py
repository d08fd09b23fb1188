"""On real NCCL ranks, in BF16, the speedups are as close to FP32 as stock is, in the losses and in every gradient.

One GPU is enough, since the ranks can share it; more are used if they are there. The FP32 reference is stock in the
same layout on CPU ranks.
"""

import pytest
from fast_layouts import ALONE, RECIPES, errors, first_step, require_fused, write_inputs

pytestmark = pytest.mark.gpu
ROW = 512
REAL_HEADS = "model.mamba_num_heads=64 model.mamba_head_dim=64 model.mamba_state_dim=128 model.mamba_chunk_size=128"


def allowance(count):
    """Two errors of the same size differ by chance, and the fewer the numbers the more."""
    return 1.25 + 6 / count**0.5


@pytest.mark.parametrize("recipe", ["full", "lora"])
@pytest.mark.parametrize("name", ALONE | RECIPES)
def test_as_close_to_fp32_as_stock(megaplug, gpu_megaplug, tmp_path, name, recipe):
    write_inputs(tmp_path, ROW)
    layout = (ALONE | RECIPES)[name]
    step = (tmp_path, ROW, recipe, layout._replace(words=f"{layout.words} {REAL_HEADS * (layout.model == 'nano')}"))
    exact, _ = first_step(megaplug, *step, "probe", "platform=cpu")
    stock = errors(first_step(gpu_megaplug, *step, "probe", "--share-gpus")[0], exact)
    found, manifest = first_step(gpu_megaplug, *step, "auto", "--share-gpus")
    require_fused(layout, manifest)
    fast = errors(found, exact)
    tallies = {key for key in stock if key.endswith(("tokens_per_expert", "balancing_loss"))}
    ours, theirs, size = (
        sum(sizes[key][part] ** 2 for key in stock.keys() - tallies - {"losses"}) ** 0.5
        for sizes, part in [(fast, 0), (stock, 0), (stock, 1)]
    )
    print(f"{name}, {recipe}: gradients {ours / size:.5f}, stock {theirs / size:.5f};", end=" ")
    print(f"losses {fast['losses'][0] / fast['losses'][1]:.5f}, stock {stock['losses'][0] / stock['losses'][1]:.5f}")
    assert all(fast[key][0] <= 5e-3 * fast[key][1] for key in tallies), {key: fast[key] for key in tallies}
    worse = {key: (fast[key][0], *stock[key]) for key in stock.keys() - tallies}
    assert not {key: each for key, each in worse.items() if not each[0] <= each[1] * allowance(each[3])}
    assert ours < 1.05 * theirs and ours < 0.05 * size  # the second, in case stock is wrong
