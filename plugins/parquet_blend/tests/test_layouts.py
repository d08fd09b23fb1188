"""The same conversation in every layout that is recognised."""

import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from core_hooks import MegaplugError

USER, ASSISTANT = {"role": "user", "content": "Add\n\n1 1"}, {"role": "assistant", "content": "2"}
QUESTION, MESSAGES = USER["content"], [USER, ASSISTANT]
TEXT = f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n2<|im_end|>\n"
PARTS = [{"type": "text", "text": "Add\n\n"}, {"type": "text", "text": "1 1"}]
VERL = {"data_source": "gsm8k", "prompt": [USER], "reward_model": {"ground_truth": "2"}}


@pytest.mark.parametrize(
    "record",
    [
        {"messages": MESSAGES, "prompt": "a copy of the first turn", "id": 5},
        {"messages": json.dumps(MESSAGES), "tools": ""},
        {"messages": [json.dumps(message) for message in MESSAGES]},
        {"Messages": [{"Role": "USER", "Content": PARTS}, ASSISTANT | {"tool_calls": None}]},
        {"conversations": [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": "2"}]},
        {"instruction": "Add", "input": "1 1", "output": "2"},
        {"instruction": QUESTION, "input": "", "output": "2"},
        {"instruction": "Add", "context": "1 1", "response": "2"},
        {"prompt": QUESTION, "completion": "2"},
        {"prompt": [USER], "completion": [ASSISTANT]},
        {"question": QUESTION, "answer": 2, "messages": None},
        {"input": QUESTION, "output": "2"},
        VERL | {"extra_info": {"answer": "2", "question": "Add"}},
        {"prompt": json.dumps([USER]), "extra_info": json.dumps({"answer": "2"})},
    ],
)
def test_layouts(packed, record):
    (sequence,) = packed([record])[1]
    assert (sequence.text, sequence.learned) == (TEXT, ["2<|im_end|>"])


def test_lines_that_are_bare_lists_of_messages(packed):
    assert [sequence.text for sequence in packed([MESSAGES, MESSAGES])[1]] == [TEXT, TEXT]


def test_verl_parquet_and_a_pandas_csv(packed, tmp_path):
    pq.write_table(pa.Table.from_pylist([VERL | {"extra_info": {"answer": "2"}}]), tmp_path / "verl.parquet")
    pd.DataFrame({"messages": [MESSAGES]}).to_csv(tmp_path / "frame.csv")
    assert [packed(tmp_path / name)[1][0].text for name in ("verl.parquet", "frame.csv")] == [TEXT, TEXT]


@pytest.mark.parametrize(
    ("record", "columns"),
    [
        ({"Problem": QUESTION, "Solution": "2", "answer": "no"}, {"prompt": "problem", "response": "Solution"}),
        ({"chat": MESSAGES, "question": "no", "answer": "no"}, {"messages": "chat"}),
        ({"question": QUESTION, "answer": "no", "response": "2"}, {"response": "response"}),
        (VERL, {"response": "reward_model.ground_truth"}),
    ],
)
def test_named_columns(packed, record, columns):
    assert packed([record], columns=columns)[1][0].text == TEXT


def test_system_and_history_columns(packed):
    (sequence,) = packed([{"system": "S", "history": [["a", "b"]], "instruction": QUESTION, "output": "2"}])[1]
    assert sequence.text.startswith("<|im_start|>system\nS<|im_end|>\n<|im_start|>user\na")
    assert sequence.learned == ["b<|im_end|>", "2<|im_end|>"]


def test_tools_and_reasoning_in_every_spelling(packed, real_template, tmp_path):
    tools = [{"name": "add"}, {"name": "neg"}]
    calls = [{"name": "add", "arguments": {"a": 1}}, {"name": "neg", "arguments": {"b": "x"}}]
    result = {"role": "tool", "content": '{"sum": 2}'}
    asked = {"role": "assistant", "content": None, "tool_calls": [{"function": call} for call in calls]}
    plain = {"tools": tools, "messages": [USER, asked, result, ASSISTANT | {"reasoning_content": "hm"}]}
    parts = [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "2"}]
    spellings = [
        plain,
        {
            "tools": json.dumps(tools),
            "messages": [USER, asked | {"tool_calls": json.dumps(calls)}, result, ASSISTANT | {"content": parts}],
        },
        {
            "tools": [json.dumps(tool) for tool in tools],
            "conversations": [
                USER,
                {"from": "function_call", "value": json.dumps(calls)},
                {"from": "observation", "value": {"sum": 2}},
                ASSISTANT | {"reasoning": "hm"},
            ],
        },
    ]
    pq.write_table(pa.Table.from_pylist([plain]), tmp_path / "structs.parquet")
    template = real_template("qwen3_5_think")
    sequences = [
        s for source in (spellings, tmp_path / "structs.parquet") for s in packed(source, chat_template=template)[1]
    ]
    assert [sequence.text for sequence in sequences] == [sequences[0].text] * 4
    assert sequences[0].learned[1] == "<think>\nhm\n</think>\n\n2<|im_end|>"


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": MESSAGES, "question": "a", "answer": "b"}, "ambiguous.*messages or as question . answer"),
        ({"question": "a", "Question": "b", "answer": "c"}, "two fields are called 'question'"),
        ({"body": "a"}, "no known layout has the fields body"),
        (VERL, "reward_model.ground_truth"),
        ({"question": "", "answer": "b"}, "question is empty"),
        ({"question": "a", "answer": ["b", "c"]}, "answer must be text"),
        ({"messages": "hello"}, "not valid JSON"),
        ({"messages": [USER, {"role": "narrator", "content": "a"}]}, "message 2 has the unknown role 'narrator'"),
        ({"messages": [USER, {"role": "assistant", "text": "a"}]}, "message 2 has no content, only text"),
        ({"messages": [USER | {"content": [{"type": "image_url"}]}, ASSISTANT]}, "type 'image_url'"),
        ({"messages": [USER, ASSISTANT | {"tool_calls": [{"name": "f", "arguments": "{oops"}]}]}, "not valid JSON"),
        ({"system": "a", "messages": [{"role": "system", "content": "b"}, *MESSAGES]}, "both a system field"),
    ],
)
def test_what_is_unclear_is_refused(packed, record, message):
    with pytest.raises(MegaplugError, match=rf"data\.jsonl, line 2: .*{message}"):
        packed([{"messages": MESSAGES}, record])
