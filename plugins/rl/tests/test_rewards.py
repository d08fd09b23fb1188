"""The bundled rewards, a user's own, and what happens when one fails."""

import re
import sys
import time
from pathlib import Path

import pytest

from core_hooks import HOST_METRICS, MegaplugError
from core_hooks.inference import choose_rewards
from core_hooks.testing import Conformance
from megaplug_parquet_blend import ANSWER_FIELDS, read_prompts
from megaplug_rl.evaluation.summary import summarise
from megaplug_rl.rewards import bundled
from megaplug_rl.rewards.grader import Grader

PAGE = (Path(__file__).parents[3] / "docs/evaluation.md").read_text()
RECORD = {"question": "What is 6 times 7?", "answer": "6 * 7 = 42\n#### 42"}


@pytest.fixture
def grade(write):
    def grade_last(specs, texts, records=(RECORD,), timeout=60):
        prompts, _ = read_prompts([write(records)])
        grader = Grader(choose_rewards(specs), timeout)
        grader.check_records(prompts)
        return grader.grade(prompts[-1], texts, [[1] * len(text) for text in texts])

    return grade_last


@pytest.mark.parametrize(
    ("reward", "fields", "right", "wrong"),
    [
        ("exact", RECORD, [" 42\n", "<think>41</think>42", "So\n#### 42"], ["42.", "It is 42"]),
        ("exact=meta.Best", {"answer": "a", "meta": {"best": 0}}, ["0"], ["a"]),
        ("math", RECORD, ["It is 42.", "7 of 6: $\\boxed{42}$, not 5", "<think>\\boxed{1}</think>42.0"], ["42 or 41"]),
        ("math", {"answer": "#### 1,250"}, ["That is $1250.", "\\boxed{1250}\n#### Check\nIt is 5 x 250"], ["250"]),
        ("math", {"reward_model": {"ground_truth": "\\frac{1}{2}"}, "answer": "3"}, ["0.5", "$2/4$"], ["3", "2"]),
        ("exact", RECORD, ["<think>6*7</think>\n<answer>42</answer>"], ["<think>So\n#### 42"]),
        ("exact", {"target": "4"}, ["4"], ["5"]),
        ("exact", {"response": "It may be 5.", "expected_answer": "4"}, ["4"], ["It may be 5."]),
        ("exact", {"answer": 42.0}, ["42", "42.0"], ["4", "420"]),
        ("exact", {"answer": 1e-5}, ["0.00001", "1e-05"], ["0"]),
        ("exact", {"answer": True}, ["true", "True"], ["false", "1"]),
        (
            "math",
            RECORD,
            [
                "<think>6*7</think>\n<answer>42</answer>",
                "**42**",
                "6 * 7 = 42",
                "A: 42",
                "42 cm",
                "A 6-day week of 7-hour days has 42 hours.",
                "6 \\times 7 = 42, so it is 42",
            ],
            ["<think>It may be \\boxed{42}", "<answer>41</answer> 42"],
        ),
        (
            "math",
            {"answer": 2},
            ["#### 2", "x = 2", "So x = 2.", "\\sqrt{4}"],
            [
                "#### 2\\sqrt{3}",
                "2\\pi",
                "2√3",
                "(1, 2)",
                "xy + 2",
                "It is 2\\sqrt{3}.",
                "It is (1, 2)",
                "It is x+2",
                "#### 2\\pi\nDone",
            ],
        ),
        ("math", {"answer": "2\\sqrt{3}"}, ["#### 2\\sqrt{3}", "\\sqrt{12}", "It is 2\\sqrt{3}.", "2√3"], ["2"]),
        ("math", {"answer": "2\\pi"}, ["#### 2\\pi", "\\pi \\cdot 2"], ["2"]),
        ("math", {"answer": "\\sqrt{2}"}, ["\\sqrt{2}", "2^{1/2}"], ["2"]),
        ("math", {"answer": "(1, 2)"}, ["(1, 2)", "(1,2)"], ["2", "(2, 1)"]),
        ("math", {"answer": "x+1"}, ["x+1", "1 + x"], ["1", "x+2"]),
        ("math", {"answer": 0.00001}, ["\\boxed{0.00001}", "It is 1e-5.", "10^{-5}"], ["1", "0.00002"]),
        ("math", {"answer": "1e-5"}, ["\\boxed{0.00001}"], ["\\boxed{e-5}"]),
        ("math", {"answer": "1e-7"}, ["0.0000001"], ["0.0000002", "0"]),
        ("math", RECORD, ["It's 42", "42!", "£42", "The area is 42 cm^2.", "Thus n + 2 = 44, n = 42"], ["It is 42x^2"]),
        ("math", {"answer": 1000}, ["1 000", "1,000.", "1e3", "\\$1000"], ["1"]),
        (
            "math",
            RECORD,
            ["42 = 6*7", "4.2 \\times 10^1"],
            ["I cannot compute 6*7.", "\\boxed{40+2}", "x = 6 \\times 7"],
        ),
        ("math", {"answer": 9}, ["81/9 = 9", "3^2"], ["To find 81/9, we", "\\frac{81}{9}", "$81 \\div 9$", "10 - 1"]),
        ("math", {"answer": -5}, ["The answer is \u22125", "$-5$"], ["5", "10-15"]),
        ("regex=^<a>.*</a>$", {}, ["<a>x\ny</a>"], ["<a>x"]),
    ],
)
def test_the_bundled_rewards_conform_and_tell_right_from_wrong(reward, fields, right, wrong):
    assert Conformance().check_reward(reward, right + wrong, fields) == [1] * len(right) + [0] * len(wrong)


@pytest.mark.parametrize(
    ("question", "truth", "right", "copy"),
    [
        ("What is 2^10?", "1024", "4^5", "$2^{10}$"),
        ("Simplify $\\sqrt{12}$.", "2\\sqrt{3}", "2\\sqrt{3}.", "\\sqrt{12}"),
        ("Reduce 2/4.", "1/2", "0.5", "$\\frac{2}{4}$"),
        ("Expand (x + 1)^2.", "x^2+2x+1", "1 + 2x + x^2", "(x+1)^2"),
        ("Which is larger, 3/4 or 6/9 + 1/12?", "0.75", "It is 3/4.", "$6/9 + 1/12$"),
        ("Is it $1+\\pi$ or $2\\pi - \\pi + 1$?", "\\pi+1", "$1+\\pi$", "$2\\pi - \\pi + 1$"),
    ],
)
def test_math_pays_nothing_for_the_questions_own_expression(grade, question, truth, right, copy):
    grades = grade(["math"], [right, copy], [{"question": question, "answer": truth}])
    assert grades.totals == [1, 0] and grades.metrics == {"math_gave_up": [0]}


def test_exact_takes_a_number_as_it_was_typed(grade):
    assert grade(["exact"], ["1.50", "1.5"], '{"question": "Price?", "answer": 1.50}').totals == [1, 0]


@pytest.mark.parametrize("field", ["ground_truth", "Answer", *ANSWER_FIELDS])
def test_a_records_own_answer_outranks_its_final_message(grade, field):
    messages = [{"role": "user", "content": "1+1?"}, {"role": "assistant", "content": "3"}]
    assert grade(["exact"], ["2", "3"], [{"messages": messages, field: "2"}]).totals == [1, 0]


def test_math_reports_an_answer_that_it_gives_up_on(grade, monkeypatch):
    monkeypatch.setattr(bundled, "_MATH_SECONDS", 1)
    grades = grade(["math"], ["$9^{9^{9^{9}}}$", "42"])
    assert grades.totals == [0, 1] and grades.metrics == {"math_gave_up": [0.5]}


def test_the_manuals_reward_adds_to_others_by_weight(grade, write):
    file = write(re.search(r"```python\n(.*?)```", PAGE, re.S)[1], "a=b.py")
    grades = grade([f"2*{file}:brief", "-0.5*regex=4", "regex=x.py:y"], ["42", "4" * 40, "x.py:y"])
    assert grades.totals == [1.5, -0.5, 3] and list(grades.by_reward) == ["brief", "regex", "regex_2"]


def test_a_reward_file_imports_its_neighbour(grade, write, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write("BONUS = 3\n", "reward_neighbour.py")
    source = """
def scheduled(trainer_state, log_metric, **others):
    from reward_neighbour import BONUS
    log_metric("share", float("nan"))
    return [BONUS + trainer_state.global_step / trainer_state.max_steps]
"""
    grades = grade([f"{write(source, 'own.py')}:scheduled"], ["42"])
    assert (grades.totals, grades.metrics) == ([3], {})


def test_no_metric_of_a_reward_replaces_one_of_the_runs(grade, write):
    file = write("def own(log_metric, metric, **others):\n    log_metric(metric[0], 1)\n", "own.py")
    for name in (*HOST_METRICS, "reward", "reward_own"):
        with pytest.raises(MegaplugError, match=f"the reward own .* metric named '{name}'"):
            grade([f"{file}:own"], ["42"], [RECORD | {"metric": name}])


def test_trls_rewards_work_unchanged(megaplug, write):
    file = write("from trl.rewards import accuracy_reward, think_format_reward\n", "theirs.py")
    specs = [f"{file}:accuracy_reward", f"0.5*{file}:think_format_reward"]
    data = write([{"prompt": [{"role": "user", "content": "Half?"}], "solution": "$\\frac{1}{2}$"}])
    texts = ["<think>So</think> \\boxed{0.5}", "\\boxed{0.5}", "\\boxed{3}"]
    assert megaplug.call(__file__, "totals", specs=specs, data=data, texts=texts) == [1.5, 1, 0]


def totals(specs, data, texts):
    return Grader(choose_rewards(specs)).grade(read_prompts([data])[0][0], texts, [[1]] * len(texts)).totals


def test_a_reward_gets_trls_arguments(grade, write):
    source = """
async def spy(log_extra, log_metric, trainer_state, **arguments):
    log_extra("seen", [arguments])
    return [None, 2]
"""
    specs = [f"{write(source, 'spy.py')}:spy", "regex=a"]
    grades = grade(specs, ["a", "bb"], [{"prompt": "Hi", "Level": 3}, {"prompt": "Go", "kind": "x"}])
    assert grades.totals == [1, 2]
    assert grades.extras["seen"][0] == {
        "prompts": ["Go", "Go"],
        "completions": ["a", "bb"],
        "completion_ids": [[1], [1, 1]],
        "Level": [None, None],
        "kind": ["x", "x"],
    }


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 1 / 0", "failed (ZeroDivisionError"),
        ("return [].strip()", "bad.py, line 3. Mend"),
        ("raise SystemExit", "failed (SystemExit"),
        ("return [float('nan')]", "returned [nan]"),
        ("return ['1']", "returned ['1']"),
        ("return 1.0", "returned 1.0 for 1 answer."),
        ("return [1, 1]", "returned [1, 1] for 1 answer."),
        ("return [None]", "every reward returned None"),
        ("while True: pass", "gave no score within 0.1 s"),
        ("try: time.sleep(60)\n    except: return [0]", "gave no score within 0.1 s"),
    ],
)
def test_a_reward_that_fails_names_its_record(grade, write, body, message):
    file = write(f"import time\ndef bad(**arguments):\n    {body}\n", "bad.py")
    start = time.monotonic()
    with pytest.raises(MegaplugError, match=rf"prompts.jsonl, line 2: .*{re.escape(message)}"):
        grade([f"{file}:bad"], ["42"], [RECORD, RECORD], timeout=0.1 if "within" in message else 60)
    assert time.monotonic() - start < 30


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("mat", "Did you mean math?"),
        ("regex", "needs a pattern"),
        ("regex=(", "is not valid"),
        ("1.2.3*math", "has the weight 1.2.3"),
        ("1e999*math", "has the weight 1e999"),
        ("gone.py:f", "gone.py does not exist"),
        ("own.py", "names no function"),
        ("own.py:scor", "Did you mean score?"),
        ("own.py:Judge", "is a class. Give it a __call__, add `score = Judge()`"),
        ("broken.py:f", "broken.py failed (SyntaxError"),
        ("exact=answr", "line 1: the reward exact cannot score it. The record's answr is missing or empty. Did you"),
        ("math", "line 2: the reward math cannot score it. The record has no ground truth"),
    ],
)
def test_a_wrong_reward_is_refused_before_any_answer(write, monkeypatch, tmp_path, spec, message):
    monkeypatch.chdir(tmp_path)
    write("def score(**arguments): pass\nclass Judge: pass\n", "own.py")
    write("def", "broken.py")
    prompts, _ = read_prompts([write([RECORD, {"question": "Why?", "answer": " "}])])
    with pytest.raises(MegaplugError, match=re.escape(message)):
        Grader(choose_rewards([spec])).check_records(prompts)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ("completions", "end its parameters with **others"),
        (
            "solution, **others",
            "solution, which no record has. Beside prompts and completions, it gets the fields question, answer.",
        ),
        ("completion, **others", "Did you mean completions"),
        ("completions, /, **others", "remove the /"),
        ("data_source, solution_str, ground_truth, extra_info=None", "It has verl's signature"),
    ],
)
def test_a_reward_that_cannot_be_called_is_refused_before_any_answer(write, parameters, message):
    grader = Grader(choose_rewards([f"{write(f'def bad({parameters}): ...', 'bad.py')}:bad"]))
    with pytest.raises(MegaplugError, match=rf"The reward bad cannot be called\. .*{re.escape(message)}"):
        grader.check_records(read_prompts([write([RECORD])])[0])


def test_a_default_a_later_record_or_a_decorator_may_fill_a_parameter(grade, write):
    source = """
import functools
def inner(level, bonus, solution_str=None, **others):
    return [level[0] + bonus]
@functools.wraps(inner)
def score(**arguments):
    return inner(bonus=1, **arguments)
plain = functools.partial(inner, bonus=2)
"""
    file = write(source, "own.py")
    assert grade([f"{file}:score", f"{file}:plain"], ["42"], [RECORD, RECORD | {"level": 3}]).totals == [9]


def test_the_summary_has_the_known_intervals_and_pass_at_k():
    # Wilson's interval for 81 of 263 is an example in Newcombe's comparison of methods (1998).
    assert summarise([[1]] * 81 + [[0]] * 182)["interval"] == pytest.approx([0.2553, 0.3662], abs=1e-4)
    assert summarise([[1, 0, 0], [0, 0, 0]])["pass_at"] == pytest.approx({"1": 1 / 6, "2": 1 / 3, "3": 1 / 2})
    graded = summarise([[0.5, 1.5], [3, None], [None, None]])
    assert graded == {"prompts": 2, "mean": 2, "interval": pytest.approx([0.04, 3.96], abs=1e-3), "pass_at": {}}
