"""What export does to be quick changes no result: views for copies, shared products, threads and its own read plan."""

import pytest
import torch
from safetensors import SafetensorError
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from core_hooks.upstream.adapters import Factors
from core_hooks.upstream.weights import _plan_reads
from core_hooks.verbs.export.merge import Merger, Update
from core_hooks.verbs.export.stacking import empty_in_huge_pages, joining_without_copies
from core_hooks.verbs.export.weights import write_shards


@pytest.mark.parametrize("join", [torch.cat, torch.stack])
def test_only_adjacent_matrices_are_joined_as_a_view(join):
    block = empty_in_huge_pages((5, 64, 64), torch.float32).normal_()
    adjacent = list(block[1:4])
    others = [[block[1], block[0]], [block[0], block[2]], [block[0], block.clone()[1]], [block[0].T, block[1].T]]
    cases = [(adjacent, 0), (adjacent, 1), *((parts, 0) for parts in others)]
    joined = list(joining_without_copies(join(parts, dim=dim) for parts, dim in cases))
    assert all(torch.equal(found, join(parts, dim=dim)) for found, (parts, dim) in zip(joined, cases, strict=True))
    assert [each.untyped_storage() is block.untyped_storage() for each in joined] == [True] + 5 * [False]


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
    with pytest.raises((SafetensorError, OSError)):
        write_shards(((str(number), torch.ones(2)) for number in range(3)), tmp_path, 12)
    assert not list(tmp_path.glob("*.safetensors"))
