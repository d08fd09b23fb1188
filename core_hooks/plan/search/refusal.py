"""What to say when no layout fits: the fewest GPUs that would do, and whether LoRA would."""

import math

from core_hooks.check.memory.estimate import GIB
from core_hooks.check.memory.parameters import count_parameters
from core_hooks.check.shape import Shape
from core_hooks.check.speed.cards import card_of
from core_hooks.check.values import value_problems
from core_hooks.config.adapter import named_adapter
from core_hooks.plan.search import choices
from core_hooks.plan.search.ranking import Ranking
from core_hooks.plan.search.trials import Trials

MOST_GPUS = 1024


def refusal(trials: Trials, shape: Shape, ranks: int, *, lora: str = "--lora") -> str:
    """`lora` is how the user would ask for that."""
    name = trials.machine.hardware.name
    lines = [_cause(trials, shape, ranks)]
    if fewest := fewest_gpus(trials, shape):
        lines.append(f"The fewest GPUs that would do: {fewest} ({name}:{fewest}).")
    else:
        lines.append(f"No number of these GPUs up to {MOST_GPUS:,} would do. Shorten the rows, or take larger GPUs.")
    if trials.config.peft is None:
        lines.append(_with_lora(trials, shape, ranks, lora))
    return " ".join(lines)


def fewest_gpus(trials: Trials, shape: Shape) -> int | None:
    """Any number within a node, and whole nodes beyond."""
    hardware, config = trials.machine.hardware, trials.config
    node, element = card_of(hardware).node, config.model.params_dtype.itemsize
    weights = (count_parameters(config, trials.components.provider) or 0) * element / GIB
    least = math.ceil(weights * (2 if config.peft is None else 1) / (hardware.memory_gib or 1))
    counts = (*range(1, node), *range(node, MOST_GPUS + 1, node))
    return next((count for count in counts if count >= least and _fits(trials, shape, count)), None)


def _fits(trials: Trials, shape: Shape, ranks: int) -> bool:
    ranking = Ranking(trials, shape, ranks)
    return any(
        ranking.could_fit(*each) and next(ranking.fitting(*each), None) for each in ranking.smallest(widest_ep=True)
    )


def _cause(trials: Trials, shape: Shape, ranks: int) -> str:
    hardware, ranking = trials.machine.hardware, Ranking(trials, shape, ranks)
    where = f"{hardware.name}:{ranks}"
    held = sorted(trials.fixed & {*choices.SIZES.values(), *choices.RECOMPUTE, *choices.OFFLOAD, *choices.ROWS})
    given = f", with {' and '.join(held)} as you set {'them' if held[1:] else 'it'}" if held else ""
    sizes = [lean.memory_gib for each in ranking.smallest(widest_ep=True) if (lean := ranking.leanest(*each))]
    if sizes and min(sizes) <= ranking.limit:
        return f"No layout fits {where}{given}: the GPUs would hold it with optimizer offload, but the host would not."
    if sizes:
        return (
            f"No layout fits {where}{given}: the leanest needs {min(sizes):.1f} GiB on each GPU, "
            f"and a plan may take {ranking.limit:.1f} of its {hardware.memory_gib:.1f}."
        )
    problems = value_problems(trials.edited({}), ranks, trials.components.provider) if held else []
    batch = trials.config.train.global_batch_size
    return " ".join(
        [
            f"No layout divides this job over {where}{given}: its heads, layers and rows, or "
            f"train.global_batch_size ({batch}), do not split that way.",
            *problems,
        ]
    )


def _with_lora(trials: Trials, shape: Shape, ranks: int, word: str) -> str:
    config = trials.edited({})
    config.peft = named_adapter("lora", config.model)
    lora = Trials(trials.request, trials.machine, trials.components, config, trials.fixed)
    if _fits(lora, shape, ranks):
        return f"LoRA would fit on {ranks}: add {word}."
    fewest = fewest_gpus(lora, shape)
    return f"LoRA would not fit on {ranks} either" + (f", but would on {fewest}." if fewest else ".")
