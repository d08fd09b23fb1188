"""The same two conversations, however they were saved."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from core_hooks import MegaplugError
from megaplug_parquet_blend import pack
from megaplug_parquet_blend.raw.record import MAX_RECORD_CHARS

PAIRS = [("Où est le café, déjà?", 'Là; "près" de\nla gare.'), ("What is 6 x 7?", "42")]
RECORDS = [{"question": question, "answer": answer} for question, answer in PAIRS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
TEXTS = [f"<|im_start|>user\n{q}<|im_end|>\n<|im_start|>assistant\n{a}<|im_end|>\n" for q, a in PAIRS]


def table(delimiter=",", header=("question", "answer")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([header, *PAIRS])
    return text.getvalue()


def parquet(records):
    pq.write_table(pa.Table.from_pylist(records), buffer := io.BytesIO())
    return buffer.getvalue()


def zipped(*names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, LINES)
    return buffer.getvalue()


FILES = {
    "plain.jsonl": LINES,
    "windows.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "mac.jsonl": LINES.replace("\n", "\r"),
    "joined.jsonl": LINES.replace("\n", "\n\ufeff"),
    **{f"{name}.jsonl": LINES.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")},
    "array.json": json.dumps(RECORDS, indent=2),
    "array_by_another_name.jsonl": json.dumps(RECORDS),
    "indented.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "UPPER.JSONL.GZ": gzip.compress(LINES.replace("question", "Question").encode()),
    "a.jsonl.bz2": bz2.compress(LINES.encode()),
    "a.jsonl.xz": lzma.compress(LINES.encode()),
    "a.jsonl.zst": pa.compress(LINES.encode(), "zstd", asbytes=True),
    "a.zip": zipped("a.jsonl"),
    "comma.csv": table(),
    "spaced.csv": table().replace(",answer", ", answer").replace('?",', '?", ').replace(",42", ", 42"),
    "semicolon.csv": ("sep=;\r\n" + table(";", (" Question", "ANSWER ")) + ";\r\n").encode("cp1252"),
    "excel.txt": table("\t").encode("utf-16"),
    "titled.csv.gz": gzip.compress(("[draft] My data\n\n" + table("|")).encode()),
    "a.parquet": parquet(RECORDS),
    "a.parquet.gz": gzip.compress(parquet(RECORDS)),
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(packed, name):
    assert [sequence.text for sequence in packed(FILES[name], name)[1]] == TEXTS


@pytest.mark.parametrize("name", ["plain.jsonl", "array.json", "indented.json"])
def test_records_may_cross_the_read_buffer(packed, monkeypatch, name):
    monkeypatch.setattr("megaplug_parquet_blend.raw.json_records._BLOCK", 3)
    assert [sequence.text for sequence in packed(FILES[name], name)[1]] == TEXTS


def test_a_cell_keeps_its_indentation(packed):
    assert packed("question,answer\ndef f():,    pass\n", "a.csv")[1][0].learned == ["    pass<|im_end|>"]


def test_a_guessed_encoding_is_reported_and_another_can_be_named(packed):
    assert "read as cp1252" in str(packed(LINES.encode("cp1252"))[0])
    russian = '{"question": "Где?", "answer": "Здесь"}'.encode("koi8-r")
    assert packed(russian, encoding="koi8-r")[1][0].learned == ["Здесь<|im_end|>"]


BAD_FILES = {
    "syntax.jsonl": (LINES + '\n{"question": "a" "answer"}\n' + LINES, "line 4: not valid JSON"),
    "open.jsonl": (LINES + '{"question": "a\n' + LINES, "line 3: not valid JSON"),
    "cut.json": (json.dumps(RECORDS, indent=1)[:-2], "line 9: the file ends before its array"),
    "twice.jsonl": (
        LINES + '{"question": "a", "answer": "b", "answer": "c"}',
        "line 3: the key 'answer' appears twice",
    ),
    "number.jsonl": (LINES + "12", "line 3: the record is 12"),
    "damaged.jsonl": (LINES.encode() + b'{"question": "\xff"}', "line 3: the bytes are not utf-8"),
    "surrogate.jsonl": (LINES + r'{"question": "\ud83d", "answer": "b"}', "line 3: .*surrogate"),
    "deep.jsonl": (LINES + '{"a":' + "[" * 65 + "]" * 65 + "}", "line 3: .*limit of 64 levels"),
    "deeper.jsonl": ("[" * 500_000, "line 1: .*limit of 64 levels"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-12], "damaged"),
    "ragged.csv": (table() + "a,b,c\n", "line 5: 3 cells under 2 columns"),
    "short.csv": (table() + "a\n", "line 5: 1 cells under 2 columns"),
    "quote.csv": (table() + 'a,"b\n', "line 5: not valid CSV"),
    "columns.csv": ("question,answer,Answer\n", "line 1: two columns are called 'answer'"),
    "unknown.csv": ("left,right\n1,2\n", "line 1: .*--column"),
    "two.zip": (zipped("a", "b"), "archive of 2 files"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    "packed.parquet": (parquet([{"seq_start_id": [0]}]), "packed already"),
    "unknown.parquet": (parquet([{"text": "a"}]), "row 1: no known layout has the fields text"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_files_are_named_with_line_and_cause(packed, tmp_path, name):
    content, message = BAD_FILES[name]
    with pytest.raises(MegaplugError, match=f"{name}.*{message}"):
        packed(content, name)
    assert not (tmp_path / "out0").exists()


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '\n{"question": "'), ("a.csv", "question,answer\n")])
def test_a_huge_line_is_refused_without_reading_to_its_end(packed, name, start):
    endless = gzip.compress(start.encode()) + gzip.compress(b"a" * MAX_RECORD_CHARS, 1) * 3 + b"not gzip"
    with pytest.raises(MegaplugError, match="line 2: the record is over the limit"):
        packed(endless, name)


def test_hugging_face_datasets_saved_or_by_name(packed, tokenizer, read_back, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    splits = {"train": datasets.Dataset.from_list(RECORDS), "test": datasets.Dataset.from_list(RECORDS[1:])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    assert [sequence.text for sequence in packed(tmp_path / "saved")[1]] == TEXTS
    assert [sequence.text for sequence in packed(tmp_path / "saved", split="test")[1]] == TEXTS[1:]

    (tmp_path / "repository").mkdir()
    (tmp_path / "repository/train.jsonl").write_text(LINES)
    options = {"tokenizer": tokenizer, "seq_length": 256, "out": tmp_path / "hub"}
    pack(f"hf://{tmp_path}/repository", **options)
    assert [sequence.text for sequence in read_back(tmp_path / "hub")] == TEXTS
    with pytest.raises(MegaplugError, match="--split"):
        pack(f"hf://{tmp_path}/repository", split="absent", **options)
