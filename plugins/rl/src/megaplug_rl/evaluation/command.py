"""The arguments and the printed result of `megaplug eval`."""

import json
from argparse import ArgumentParser, Namespace
from typing import Any

from core_hooks import MegaplugError, printing_to_stderr
from megaplug_rl.evaluation.evaluate import evaluate
from megaplug_rl.rewards.grader import DEFAULT_TIMEOUT
from megaplug_rl.wording import counted


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a run folder, an exported folder, an adapter or a Hugging Face name")
    add("data", metavar="DATA", nargs="+", help="files or folders of prompts")
    add(
        "--reward",
        action="append",
        required=True,
        metavar="[WEIGHT*]NAME",
        help="a name from `megaplug list rewards`, NAME=ARGUMENT or FILE.py:FUNCTION; may be repeated",
    )
    add("--out", metavar="FILE", help="a new file for every answer (default: answers.jsonl, numbered if that exists)")
    add("--samples", type=int, default=1, metavar="K", help="the answers to each prompt, for pass@k (default: 1)")
    add("--temperature", type=float, metavar="T", help="the sampling temperature (default: 0, or 1 with --samples)")
    add("--max-tokens", type=int, default=512, metavar="N", help="the longest answer (default: %(default)s)")
    add("--limit", type=int, metavar="N", help="take only the first N prompts")
    add("--seed", type=int, default=0, metavar="N", help="the seed for sampling (default: 0)")
    add("--generator", default="auto", metavar="NAME", help="a name from `megaplug list generators` (default: auto)")
    add(
        "--reward-timeout",
        type=float,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="how long a reward may take for one prompt's answers (default: %(default)g)",
    )
    add("--column", action="append", default=[], metavar="PART=NAME", help="a column's part, as in prompt=Task")
    add("--ignore-field", action="append", default=[], metavar="NAME", help="keep this field out of the prompt")
    add("--encoding", metavar="NAME", help="the encoding of text files (default: detected)")
    add("--chat-template-kwargs", metavar="JSON", help="the template's variables, as in '{\"enable_thinking\": false}'")
    add("--json", action="store_true", help="print the result as JSON")


def run(arguments: Namespace) -> None:
    with printing_to_stderr():
        result = evaluate(
            arguments.model,
            arguments.data,
            arguments.reward,
            out=arguments.out,
            samples=arguments.samples,
            temperature=arguments.temperature,
            max_tokens=arguments.max_tokens,
            limit=arguments.limit,
            seed=arguments.seed,
            generator=arguments.generator,
            reward_timeout=arguments.reward_timeout,
            columns=dict(map(_parse_column, arguments.column)),
            ignore_fields=arguments.ignore_field,
            encoding=arguments.encoding,
            chat_template_kwargs=_parse_variables(arguments.chat_template_kwargs or "{}"),
            disable=arguments.disable,
            plugins=arguments.plugin,
        )
    print(json.dumps(result, indent=2) if arguments.json else _format(result))


def _parse_column(text: str) -> tuple[str, str]:
    part, _, name = text.partition("=")
    if not name:
        raise MegaplugError(f"--column takes PART=NAME, as in prompt=Task, not {text!r}.")
    return part, name


def _parse_variables(text: str) -> dict[str, Any]:
    try:
        variables = json.loads(text)
    except (ValueError, RecursionError):
        variables = None
    if not isinstance(variables, dict):
        raise MegaplugError(f"--chat-template-kwargs takes a JSON object, not {text[:60]!r}.")
    return variables


def _format(result: dict[str, Any]) -> str:
    summaries = dict(result["rewards"])
    if len(summaries) > 1 or any(summary["weight"] != 1 for summary in summaries.values()):
        summaries["weighted sum"] = result["total"]
    width = max(map(len, summaries))
    decoding = f"at temperature {result['temperature']:g}" if result["temperature"] else "greedy"
    lines = [f"Prompts: {result['prompts']:,}. Answers to each: {result['samples']}, {decoding}."]
    lines += [f"  {name:<{width}}  {_format_summary(each, result['prompts'])}" for name, each in summaries.items()]
    lines += [f"  {name}: {value:.4g}" for name, value in result["metrics"].items() if value]
    lines.append(
        f"An answer has {result['answer_tokens']:.1f} tokens on average, "
        f"and {result['cut_off']:.1%} were cut off at --max-tokens {result['max_tokens']}."
    )
    return "\n".join([*lines, f"Every answer is in {result['out']}."])


def _format_summary(summary: dict[str, Any], prompts: int) -> str:
    if summary["mean"] is None:
        return "applies to no prompt"
    text = f"{summary['mean']:.3f}"
    if summary["interval"]:
        low, high = summary["interval"]
        text += f" (95% interval {low:.3f} to {high:.3f})"
    if summary["prompts"] < prompts:
        text += f" on the {counted(summary['prompts'], 'prompt')} that it applies to"
    return text + "".join(f", pass@{k} {share:.3f}" for k, share in summary["pass_at"].items() if k != "1")
