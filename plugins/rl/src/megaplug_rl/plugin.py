"""Declare this plugin's records to megaplug."""

from collections.abc import Iterator

from core_hooks import CallbackProvider, Command, DatasetSource, Generator, Objective, Reward, hookimpl, lazy
from megaplug_rl.engines import GENERATORS
from megaplug_rl.engines.vllm import environment as vllm

_TRAINING = "megaplug_rl.training"


@hookimpl
def megaplug_rewards() -> Iterator[Reward]:
    yield Reward(
        name="exact",
        summary="1 if the answer is the record's ground truth; exact=FIELD names that field",
        build=lazy("megaplug_rl.rewards.bundled:ExactReward"),
    )
    yield Reward(
        name="math",
        summary="1 if math-verify finds the answer equal to the ground truth; math=FIELD names that field",
        build=lazy("megaplug_rl.rewards.bundled:MathReward"),
    )
    yield Reward(
        name="regex",
        summary="1 if the answer contains a match; write regex=PATTERN",
        build=lazy("megaplug_rl.rewards.bundled:RegexReward"),
    )


@hookimpl
def megaplug_generators() -> Iterator[Generator]:
    yield Generator(
        name="transformers",
        summary="transformers' generate, in the process that asks for the answers",
        build=lazy("megaplug_rl.engines.embedded:TransformersEngine"),
        memory=lazy("megaplug_rl.engines.memory:transformers_memory"),
    )
    yield Generator(
        name="vllm",
        summary="vLLM on each training GPU, in a process of its own that sleeps during a step",
        build=lazy("megaplug_rl.engines.vllm.engine:build"),
        unavailable=vllm.unavailable,
        memory=lazy("megaplug_rl.engines.memory:vllm_memory"),
        environment=vllm.ENVIRONMENT,
    )


@hookimpl
def megaplug_dataset_sources() -> Iterator[DatasetSource]:
    yield DatasetSource(
        name="prompts",
        summary="Prompts, with the answers that the current weights give at each step",
        config=lazy(f"{_TRAINING}.provider:PromptsConfig"),
        configure=lazy(f"{_TRAINING}.source:configure"),
        prepare=lazy(f"{_TRAINING}.source:prepare"),
        preview_lengths=lazy(f"{_TRAINING}.source:preview_lengths"),
        recognize=lazy(f"{_TRAINING}.recognize:recognize"),
        callback=lazy(f"{_TRAINING}.rollout_callback:RolloutCallback"),
        generators=GENERATORS,
        alternatives=("raw_train_data_path",),
    )


@hookimpl
def megaplug_objectives() -> Iterator[Objective]:
    yield Objective(
        name="grpo",
        summary="Group relative policy optimization, on rewards for the model's own answers",
        build=lazy(f"{_TRAINING}.grpo:Grpo"),
        configure=lazy(f"{_TRAINING}.on_policy:configure", answers_per_prompt=8),
        choose_sizes=lazy(f"{_TRAINING}.sizes:choose_sizes", full_rate=1e-6, lora_rate=1e-5),
        dataset="prompts",
        learns_from="rewards",
    )
    yield Objective(
        name="distill",
        summary="The reverse KL divergence to a teacher, on the student's own answers",
        build=lazy(f"{_TRAINING}.distill:Distill"),
        configure=lazy(f"{_TRAINING}.on_policy:configure", answers_per_prompt=1),
        choose_sizes=lazy(f"{_TRAINING}.sizes:choose_sizes", full_rate=2e-5, lora_rate=1e-4),
        dataset="prompts",
        learns_from="teacher",
    )


@hookimpl
def megaplug_callbacks() -> Iterator[CallbackProvider]:
    yield CallbackProvider(
        name="eval",
        summary="Score the model's answers to a file of prompts at each validation",
        build=lazy(f"{_TRAINING}.eval_callback:EvalCallback"),
        generators=GENERATORS,
    )


@hookimpl
def megaplug_commands() -> Iterator[Command]:
    yield Command(
        name="eval",
        summary="Score a model's answers to a file of prompts",
        configure=lazy("megaplug_rl.evaluation.command:configure"),
        run=lazy("megaplug_rl.evaluation.command:run"),
    )
