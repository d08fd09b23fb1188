"""Rewards and generators that the conformance kit must fail."""

from dataclasses import replace

from core_hooks import Generator, Reward, hookimpl

REWARDS = {
    "per_letter": lambda completions, **others: [
        1 / len(each[0]["content"]) if each[0]["content"] else 1e999 for each in completions
    ],
    "ranked": lambda completions, **others: list(range(len(completions))),
}


def wrong_engine(fault):
    def build(folder, device, workload):
        from megaplug_rl.engines.embedded import TransformersEngine

        engine = TransformersEngine(folder, device, workload)
        generate = engine.generate
        if fault == "stale":
            engine.load_weights = lambda weights: None
        elif fault == "cold":
            engine.generate = lambda prompts, seeds, sampling: generate(
                prompts, seeds, replace(sampling, temperature=1)
            )
        else:
            engine.generate = lambda prompts, seeds, sampling: generate(prompts, range(len(seeds)), sampling)
        return engine

    return build


@hookimpl
def megaplug_rewards():
    return [Reward(name=name, build=lambda argument, name=name: REWARDS[name]) for name in REWARDS]


@hookimpl
def megaplug_generators():
    return [Generator(name=fault, build=wrong_engine(fault)) for fault in ("stale", "cold", "unseeded")]
