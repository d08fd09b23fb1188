"""What export does to be quick changes no result: views for copies, shared products, threads and its own read plan."""

import io
import json
import resource
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from core_hooks.api.errors import MegaplugError
from core_hooks.upstream.adapters import Factors
from core_hooks.upstream.weights import _plan_reads
from core_hooks.verbs.export import progress
from core_hooks.verbs.export.merge import Merger, Update
from core_hooks.verbs.export.precision import in_export_dtype
from core_hooks.verbs.export.shards import write_shards
from core_hooks.verbs.export.stacking import StackMemory, joining_without_copies
from core_hooks.weights import background
from core_hooks.weights import folder as weight_folder
from core_hooks.weights.headers import read_headers


def folder_of(tensors, path, on_read=None):
    save_file(tensors, path / "model.safetensors")
    (path / "config.json").write_text("{}")
    return weight_folder.WeightFolder(path, on_read=on_read)


@pytest.mark.parametrize("join", [torch.cat, torch.stack])
def test_only_adjacent_matrices_are_joined_as_a_view(join):
    block = torch.randn(5, 64, 64)
    adjacent = list(block[1:4])
    others = [[block[1], block[0]], [block[0], block[2]], [block[0], block.clone()[1]], [block[0].T, block[1].T]]
    cases = [(adjacent, 0), (adjacent, 1), *((parts, 0) for parts in others)]
    joined = list(joining_without_copies(join(parts, dim=dim) for parts, dim in cases))
    assert all(torch.equal(found, join(parts, dim=dim)) for found, (parts, dim) in zip(joined, cases, strict=True))
    assert [each.data_ptr() == parts[0].data_ptr() for each, (parts, _) in zip(joined, cases, strict=True)] == [
        True,
        *5 * [False],
    ]


def test_a_stack_takes_the_memory_of_another_only_once_no_view_of_that_is_left():
    memory = StackMemory()
    stack = memory.empty((2, 64, 64), torch.bfloat16).fill_(1)
    address = stack.data_ptr()
    [view] = joining_without_copies(torch.stack(each) for each in [list(stack)])
    del stack
    other = memory.empty((2, 64, 64), torch.bfloat16).fill_(2)
    assert other.data_ptr() != address and view.eq(1).all()
    del view
    assert memory.empty((2, 64, 64), torch.bfloat16).data_ptr() == address


def test_neighbours_in_a_file_are_joined_as_a_view_that_outlives_them(tmp_path):
    weights = folder_of({"gate": torch.zeros(64, 64), "up": torch.ones(64, 64)}, tmp_path)
    with weights.opening_files_once():
        parts = [weights.read("gate"), weights.read("up")]
    [joined] = joining_without_copies(torch.cat(each) for each in [parts])
    assert joined.data_ptr() == parts[0].data_ptr()
    parts.clear()
    assert str(tmp_path) in Path("/proc/self/maps").read_text()
    assert torch.equal(joined, torch.cat([torch.zeros(64, 64), torch.ones(64, 64)]))
    del joined
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("is_dora", [False, True])
def test_experts_that_share_an_adapter_merge_as_each_does_alone(is_dora):
    torch.manual_seed(0)
    weights = (0.02 * torch.randn(11, 300, 1000)).bfloat16()
    factors = Factors(1e-4 * torch.randn(4, 1000), torch.randn(300, 4))
    magnitude = torch.rand(300) if is_dora else None
    alone, together, expected = Merger(torch.bfloat16), Merger(torch.bfloat16), weights.clone()
    threads = torch.get_num_threads()
    for weight in expected:
        alone.merge([Update(factors, [weight], [weight], magnitude)])
    results = torch.empty_like(weights)
    torch.set_num_threads(3)
    try:
        together.merge([Update(factors, list(weights), list(results), magnitude)])
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(results, expected) and not torch.equal(weights, expected)
    assert together.surviving_share == pytest.approx(alone.surviving_share, abs=1e-9)


@pytest.mark.parametrize("stored_rows", [8, 4])
def test_reads_are_planned_as_torch_plans_them(stored_rows):
    def chunks(experts, rows):
        corners = [(expert, row) for expert in experts for row in range(0, 8, rows)]
        return [ChunkStorageMetadata(torch.Size(corner), torch.Size((1, rows))) for corner in corners]

    def search(fqn, metadata, local):
        compared.append(len(metadata.chunks) * len(local))
        return create_read_items_for_chunk_list(fqn, metadata, local)

    compared, wanted = [], chunks([3, 1, 2], 8)
    stored = TensorStorageMetadata(TensorProperties(), torch.Size((4, 8)), chunks(range(4), stored_rows))
    reads = _plan_reads(search, "experts", stored, wanted)
    assert set(reads) == set(create_read_items_for_chunk_list("experts", stored, wanted))
    assert all(wanted[read.dest_index.index].offsets == read.dest_index.offset for read in reads)
    assert sum(compared) == (3 if stored_rows == 8 else 24)


@pytest.mark.parametrize("failing", [0, 2])
def test_a_shard_that_cannot_be_written_fails_the_export(tmp_path, failing):
    (tmp_path / f"{failing}.part").mkdir()
    with pytest.raises(OSError):
        write_shards(((str(number), torch.ones(2)) for number in range(3)), tmp_path, 12)
    assert not list(tmp_path.glob("*.safetensors"))


def test_a_write_that_fails_on_the_thread_fails_the_export(tmp_path):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**26, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            write_shards([("large", torch.empty(2**24))], tmp_path, 2**30)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not list(tmp_path.glob("*.safetensors"))


@pytest.mark.parametrize(("max_bytes", "fillers", "files"), [(2**30, 0, 1), (100, 0, 3), (2**30, 2000, 2)])
def test_the_library_reads_back_what_was_written(tmp_path, max_bytes, fillers, files):
    matrix = torch.randn(4, 6)
    tensors = {"odd": torch.randn(3).bfloat16(), "bytes": torch.arange(5, dtype=torch.uint8), "scalar": torch.ones(())}
    tensors |= {"matrix": matrix, "tied": matrix, "empty": torch.ones(0, 3)}
    if max_bytes > 100:
        tensors |= {"transposed": matrix.T, "rows": matrix[1:3], "expanded": matrix[0, :1].expand(4)}
        tensors |= {"long": torch.arange(3), "fp8": torch.randn(8).to(torch.float8_e4m3fn), "naïve": matrix.half()}
    tensors |= {f"filler.{number}": torch.ones(2) for number in range(fillers)}
    assert write_shards(tensors.items(), tmp_path, max_bytes) == len(tensors)
    assert len(list(tmp_path.glob("*.safetensors"))) == files
    found = {}
    for file in tmp_path.glob("*.safetensors"):
        found |= load_file(file)
        content = file.read_bytes()
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        assert header.pop("__metadata__") == {"format": "pt"}
        assert all(entry["data_offsets"][0] % tensors[name].itemsize == 0 for name, entry in header.items())
    assert found.keys() == tensors.keys() == read_headers(tmp_path).keys()
    for name, tensor in tensors.items():
        assert found[name].dtype == tensor.dtype and torch.equal(found[name].float(), tensor.float()), name


def test_a_written_tensor_is_freed_while_its_shard_is_still_open(tmp_path, monkeypatch):
    def tensors():
        for number in range(8):
            tensor = torch.ones(256)
            storages.append(weakref.ref(tensor.untyped_storage()))
            yield str(number), tensor
            held.append(sum(storage() is not None for storage in storages))

    storages, held = [], []
    monkeypatch.setattr(background, "_MAX_BACKLOG_BYTES", 1024)
    monkeypatch.setattr(background, "_BATCH_BYTES", 1024)
    write_shards(tensors(), tmp_path, 2**30)
    assert 1 <= max(held) <= 3


def test_a_job_larger_than_the_backlog_runs_while_the_next_is_made():
    def job(number):
        assert made[number + 1].wait(20)
        done.append(number)

    made, done = [threading.Event() for _ in range(4)], []
    with background.in_background() as submit:
        for number in range(3):
            made[number].set()
            submit(partial(job, number), 2**40)
        made[3].set()
    assert done == [0, 1, 2]


@pytest.mark.parametrize("first_bad", [0, 2])
@pytest.mark.parametrize(("value", "cause"), [(torch.nan, "is not finite"), (1e6, "is too large for float16")])
def test_the_first_bad_tensor_is_refused_before_a_shard_is_named(tmp_path, monkeypatch, first_bad, value, cause):
    monkeypatch.setattr(background, "_MAX_BACKLOG_BYTES", 0)
    monkeypatch.setattr(background, "_BATCH_BYTES", 8)
    job = SimpleNamespace(run="run", step=1, dtype="float16", allow_ruined=False)
    tensors = [(f"w{number}", torch.tensor([1.0, value if number >= first_bad else 1.0])) for number in range(3)]
    with pytest.raises(MegaplugError, match=f"w{first_bad} {cause}"):
        write_shards(in_export_dtype(tensors, job, "float32", None), tmp_path, 4)
    assert not list(tmp_path.glob("*.safetensors"))


@pytest.mark.parametrize("block_fails", [False, True])
def test_a_check_in_the_background_fails_its_block_and_explains_the_blocks_error(tmp_path, block_fails):
    def refuse(name, tensor):
        assert has_returned.wait(20)
        raise MegaplugError(f"{name} differs")

    has_returned, weights = threading.Event(), folder_of({"a": torch.ones(4)}, tmp_path, refuse)
    with pytest.raises(MegaplugError, match="a differs"), weights.checking_in_background():
        weights.read("a")
        has_returned.set()
        if block_fails:
            raise ValueError("Shape mismatch")
    with pytest.raises(MegaplugError, match="a differs"):
        weights.read("a")


def test_a_check_in_the_background_sees_the_file_and_not_what_the_block_wrote(tmp_path):
    seen = []
    weights = folder_of({"a": torch.ones(4)}, tmp_path, lambda name, tensor: seen.append(tensor.tolist()))
    with weights.opening_files_once(), weights.checking_in_background():
        weights.read("a").zero_()
    assert seen == [[1, 1, 1, 1]]


def test_a_check_in_the_background_leaves_other_threads_their_cores(tmp_path, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    weights = folder_of({"a": torch.ones(4)}, tmp_path, lambda name, tensor: None)
    with weights.checking_in_background():
        weights.read("a")
    with ThreadPoolExecutor(1) as later:
        assert later.submit(torch.get_num_threads).result() == 2


def test_an_export_that_stands_still_says_where(monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0.01)
    monkeypatch.setenv("MEGAPLUG_THREADS", "2")
    watched = progress.Progress(terminal := io.StringIO())
    tensors = watched.counting((name, torch.ones(1).expand(2**27)) for name in ("embedding", "head"))
    line, deadline = "s on 2 threads, writing head, after 0.5 GiB\n", time.monotonic() + 20
    with watched.printing():
        next(tensors), next(tensors)
        while line not in terminal.getvalue():
            assert time.monotonic() < deadline, terminal.getvalue()
            time.sleep(0.01)


def test_a_file_is_opened_once_for_a_batch_and_afresh_after_it(tmp_path, monkeypatch):
    def open_file(file):
        opened.append(file)
        return original(file)

    opened, original = [], weight_folder._open_file
    monkeypatch.setattr(weight_folder, "_open_file", open_file)
    weights = folder_of({name: torch.ones(4) for name in "ab"}, tmp_path)
    with weights.opening_files_once():
        with weights.opening_files_once():
            weights.read("a").zero_()
        assert weights.read("b").sum() == 4 and len(opened) == 1
    assert weights.read("a").sum() == 4
