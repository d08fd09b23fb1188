"""The function behind `megaplug eval`. Listing imports this module, so the heavy imports wait for the call."""

import contextlib
import json
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import batched, count
from pathlib import Path
from typing import Any, TextIO

from core_hooks import MegaplugError, Workload
from megaplug_rl.engines import GENERATORS
from megaplug_rl.evaluation.summary import summarise
from megaplug_rl.prompts import Codec, EncodedPrompt, require_positions
from megaplug_rl.rewards.grader import DEFAULT_TIMEOUT, Grader
from megaplug_rl.rollouts import Group, Sampler, answer_metrics, logged_metrics

ANSWERS_FORMAT = 1

_ANSWERS_PER_CALL = 512
"""The engine is asked for about this many answers at a time, and they are written before it gets more."""


def evaluate(
    model: str | Path,
    data: str | Path | Sequence[str | Path],
    rewards: str | Sequence[str],
    *,
    out: str | Path | None = None,
    samples: int = 1,
    temperature: float | None = None,
    max_tokens: int = 512,
    limit: int | None = None,
    seed: int = 0,
    generator: str = "auto",
    reward_timeout: float = DEFAULT_TIMEOUT,
    columns: Mapping[str, str] | None = None,
    ignore_fields: Sequence[str] = (),
    encoding: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    disable: Sequence[str] = (),
    plugins: Sequence[str | Path] = (),
) -> dict[str, Any]:
    """Score the model's answers to the prompts in `data`, write every answer to `out`, and return the summary.

    Decoding is greedy for one sample a prompt, and has a temperature of 1 for several, unless `temperature` is given.
    """
    from core_hooks import inference
    from megaplug_parquet_blend import read_prompts

    if temperature is None:
        temperature = 0.0 if samples == 1 else 1.0
    _check_numbers(samples, temperature, max_tokens, limit)
    chosen = inference.choose_rewards(
        [rewards] if isinstance(rewards, str) else rewards, disable=disable, plugins=plugins
    )
    if not chosen:
        raise MegaplugError("Name a reward, as in --reward math. `megaplug list rewards` shows them.")
    candidates = GENERATORS if generator == "auto" else [generator]
    chosen_generator = inference.choose_generator(*candidates, disable=disable, plugins=plugins)
    grader = Grader(chosen, reward_timeout)

    paths = [data] if isinstance(data, str | Path) else data
    prompts, notes = read_prompts(paths, columns=columns, ignore_fields=ignore_fields, encoding=encoding, limit=limit)
    for note in notes:
        print(note, file=sys.stderr)
    grader.check_records(prompts)
    file = _answers_path(out)

    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(inference.open_model(model, disable=disable, plugins=plugins))
        codec = Codec(folder, chat_template_kwargs)
        encoded = codec.encode(prompts)
        require_positions(folder, encoded, max_tokens, setting="--max-tokens")
        workload = Workload(
            prompts=len(encoded),
            answers_per_prompt=samples,
            prompt_tokens=max(len(prompt.ids) for prompt in encoded),
            answer_tokens=max_tokens,
            room_gib=math.inf,
        )
        engine = stack.enter_context(contextlib.closing(chosen_generator.build(folder, _device(), workload)))
        sampler = Sampler(engine=engine, codec=codec, grader=grader, max_tokens=max_tokens, temperature=temperature)
        try:
            groups = _sample_into(file, sampler, encoded, samples, seed)
        except BaseException:
            if file.is_file() and file.stat().st_size:
                print(f"The answers so far are in {file}. Some may have no rewards.", file=sys.stderr)
            elif file.is_file():
                file.unlink()
            raise

    by_reward = {each.name: summarise([group.grades.by_reward[each.name] for group in groups]) for each in chosen}
    return {
        "model": str(model),
        "generator": chosen_generator.name,
        "prompts": len(groups),
        "samples": samples,
        "temperature": temperature,
        "max_tokens": max_tokens,
        "rewards": {each.name: {"weight": each.weight, **by_reward[each.name]} for each in chosen},
        "total": summarise([group.grades.totals for group in groups]),
        **answer_metrics(groups),
        "metrics": logged_metrics(groups),
        "out": str(file),
    }


def _check_numbers(samples: int, temperature: float, max_tokens: int, limit: int | None) -> None:
    for flag, value in {"--samples": samples, "--max-tokens": max_tokens, "--limit": limit}.items():
        if value is not None and value < 1:
            raise MegaplugError(f"{flag} must be at least 1, not {value}.")
    if not 0 <= temperature < math.inf:
        raise MegaplugError(f"--temperature must be a number from 0 on, not {temperature}.")
    if samples > 1 and not temperature:
        raise MegaplugError("At --temperature 0 all of a prompt's samples are the same. Raise it, or drop --samples.")


def _answers_path(out: str | Path | None) -> Path:
    """No file is ever overwritten, since it may be the data or an earlier result."""
    if out is None:
        names = (f"answers-{number}.jsonl" if number else "answers.jsonl" for number in count())
        return next(path for path in map(Path, names) if not path.exists())
    path = Path(out).expanduser()
    if path.exists():
        raise MegaplugError(f"--out {path} exists. Delete it, or name a new file.")
    return path


def _device() -> str:
    import torch

    return "cuda:0" if torch.cuda.is_available() else "cpu"


def _sample_into(
    file: Path, sampler: Sampler, prompts: Sequence[EncodedPrompt], samples: int, seed: int
) -> list[Group]:
    from tqdm import tqdm

    groups: list[Group] = []
    with _writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    with tqdm(total=len(prompts), unit="prompt", disable=None, leave=False) as progress:
        for indices in batched(range(len(prompts)), math.ceil(_ANSWERS_PER_CALL / samples)):
            new = sampler.answer([prompts[index] for index in indices], [(seed, index) for index in indices], samples)
            try:
                for index, group in enumerate(new):
                    new[index] = sampler.grade(group)
            finally:
                # A reward that fails must not cost the answers, among which is the one that it failed on.
                with _writing(file), file.open("a", encoding="utf-8") as stream:
                    _write(new, stream)
            groups += new
            progress.update(len(new))
    return groups


def _write(groups: Sequence[Group], stream: TextIO) -> None:
    for group in groups:
        for index in range(len(group.answers)):
            line = {"format": ANSWERS_FORMAT, **group.describe(index)}
            print(json.dumps(line, ensure_ascii=False, default=str), file=stream)


@contextlib.contextmanager
def _writing(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MegaplugError(f"Cannot write {file}: {error.strerror}. Choose another --out.") from None
