"""What the parallel sizes demand of batches and sequences."""

import math
from collections.abc import Iterator

from core_hooks.api.layout import Parallel, nearest, nearest_multiples
from core_hooks.api.types import Config
from core_hooks.upstream.tree import read


def batch_problems(config: Config, parallel: Parallel) -> Iterator[str]:
    """The world must divide by TP x PP x CP."""
    train, validation = config.train, config.validation
    total, micro = train.global_batch_size, train.micro_batch_size
    if total is None or micro is None:
        return
    if not train.decrease_batch_size_if_needed:
        yield from _whole_micro_batches("train.", total, micro, parallel.dp)
    if parallel.vp and total % (micro * parallel.dp) == 0:
        yield from _interleaving(config, parallel, micro * parallel.dp)

    # Bridge checks these even when it will not validate. Unset, they follow the training sizes.
    eval_cp = config.dist.eval_context_parallel_size or parallel.cp
    eval_dp, spare = divmod(parallel.dp * parallel.cp, eval_cp)
    sizes = (validation.eval_global_batch_size or total, validation.eval_micro_batch_size or micro, eval_dp)
    if spare:
        ranks = parallel.dp * parallel.cp
        yield (
            f"dist.eval_context_parallel_size ({eval_cp}) does not divide DP x CP ({ranks}). "
            f"Set it to {nearest(eval_cp, divisors(ranks))}."
        )
    elif train.decrease_batch_size_if_needed or sizes != (total, micro, parallel.dp):
        yield from _whole_micro_batches("validation.eval_", *sizes)


def _whole_micro_batches(prefix: str, total: int, micro: int, dp: int) -> Iterator[str]:
    if total % (micro * dp):
        smaller = nearest(micro, divisors(total // dp)) if total % dp == 0 else ""
        yield (
            f"{prefix}global_batch_size ({total}) does not divide by {prefix}micro_batch_size {micro} x DP {dp}. "
            f"Set it to {nearest_multiples(total, micro * dp)}"
            + (f", or {prefix}micro_batch_size to {smaller}." if smaller else ".")
        )


def _interleaving(config: Config, parallel: Parallel, step: int) -> Iterator[str]:
    total = config.train.global_batch_size
    count, group = total // step, config.model.microbatch_group_size_per_vp_stage or parallel.pp
    if count < group or 0 < count % group < parallel.pp:
        yield (
            f"Virtual pipeline stages take micro-batches in groups of {group}, and train.global_batch_size ({total}) "
            f"makes {count}. Set it to {nearest_multiples(total, step * group)}."
        )


def sequence_problems(config: Config, parallel: Parallel) -> Iterator[str]:
    length, cp, sp = config.model.seq_length, parallel.cp, parallel.sp
    needs = {2 * cp: f"2 x CP {cp}"} if cp > 1 else {}
    if sp > 1:
        needs.setdefault(sp * cp, f"TP {sp} x CP {cp}, as sequence parallelism needs")
    if unmet := [text for step, text in needs.items() if length % step]:
        yield (
            f"model.seq_length ({length}) does not divide by {' or by '.join(unmet)}. "
            f"Set it to {nearest_multiples(length, math.lcm(*needs))}."
        )


def packing_problems(config: Config, parallel: Parallel) -> Iterator[str]:
    model, dataset, micro = config.model, config.dataset, config.train.micro_batch_size
    budgeted = read(dataset, "enable_global_batch_packing")
    if (budgeted or read(dataset, "enable_offline_packing")) and (micro or 1) > 1:
        longer = "model.max_seqlen_per_dp_cp_rank" if budgeted else "model.seq_length"
        yield f"A pack is one row, but train.micro_batch_size is {micro}. Set it to 1, and raise {longer}."

    # Ranks see unequal numbers of learned tokens, so a mean of their means would weigh the tokens wrongly.
    if budgeted or (parallel.cp > 1 and hasattr(dataset, "enable_offline_packing")):
        who = "dataset.enable_global_batch_packing" if budgeted else f"Fine-tuning with CP {parallel.cp}"
        if not model.calculate_per_token_loss:
            yield f"{who} needs the loss averaged over tokens. Set model.calculate_per_token_loss=true."
        if config.ddp.average_in_collective:
            yield f"{who} needs gradients summed over ranks. Set ddp.average_in_collective=false."

    budget = model.max_seqlen_per_dp_cp_rank
    length = read(dataset, "seq_length") or model.seq_length
    if budgeted and not model.dynamic_context_parallel and (budget or 0) * parallel.cp < length:
        yield (
            f"model.max_seqlen_per_dp_cp_rank ({budget}) x CP {parallel.cp} cannot hold a sample of {length} tokens. "
            f"Set it to at least {math.ceil(length / parallel.cp)}."
        )


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})
