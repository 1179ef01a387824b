"""What a GPU would have in each block of the cache, to check that every row reads its own tokens and no others."""

from typing import Any, NamedTuple


class Written(NamedTuple):
    """A block has the state after the first `end` tokens of this row, or the keys of those that fall in it."""

    group: int
    row: Any
    end: int


class Contents:
    """It does what vLLM's model runner does with a step, in the same order."""

    def __init__(self, scheduler):
        self._scheduler, self._blocks = scheduler, {}
        self._states = {}  # for a group and a row, its tokens so far, and how many its last step reached with drafts
        cache = scheduler.kv_cache_manager
        self._groups = list(zip(cache.coordinator.single_type_managers, cache.kv_cache_event_metadata, strict=True))

    def run(self, step, output):
        for block in step.new_block_ids_to_zero or ():
            self._blocks.pop(block, None)
        copies = step.kv_cache_block_copies or ()
        assert {source for source, _ in copies}.isdisjoint(target for _, target in copies), "a copy of a copy"
        self._blocks |= {target: self._blocks[source] for source, target in copies}
        rows = [self._scheduler.requests[name] for name in step.num_scheduled_tokens]
        starts = {row: row.num_computed_tokens - step.num_scheduled_tokens[row.request_id] for row in rows}
        new_rows = [self._scheduler.requests[each.req_id] for each in step.scheduled_new_reqs]
        sampled, drafted = (
            dict(zip(output.req_ids, output.sampled_token_ids, strict=True)),
            step.scheduled_spec_decode_tokens,
        )
        rejected = {name: len(drafts) + 1 - len(sampled[name]) for name, drafts in drafted.items()}
        for manager, (kind, window) in self._groups:
            if kind == "mamba":
                checkpoints = (step.mamba_prefill_checkpoints or {}).get(manager.kv_cache_group_id, {})
                self._states |= {(manager, row): (starts[row], starts[row]) for row in new_rows}
                self._run_recurrent_layer(manager, rows, step.num_scheduled_tokens, rejected, checkpoints)
            else:
                self._run_attention_layer(manager, window, starts, new_rows)

    def _run_recurrent_layer(self, manager, rows, counts, rejected, checkpoints):
        """All rows read their states before any writes one. A state is in the block of its step's last draft."""
        group, size = manager.kv_cache_group_id, manager.block_size
        for row in rows:
            start, reach = self._states[manager, row]
            if start:
                assert self._read(manager, row, start, reach).end == start
        for row in rows:
            start, _ = self._states[manager, row]
            reach = start + counts[row.request_id]
            end = reach - rejected.get(row.request_id, 0)
            self._states[manager, row] = end, reach
            self._blocks[_block(manager, row, reach)] = Written(group, row, end)
            if row.request_id in rejected and (block_end := end // size * size) > start:
                self._blocks[_block(manager, row, block_end)] = Written(group, row, block_end)
            if row.request_id in checkpoints:
                offset, block = checkpoints[row.request_id]
                self._blocks[block] = Written(group, row, start + offset)

    def _run_attention_layer(self, manager, window, starts, new_rows):
        """All rows write their keys before any reads them. A row's own are not checked again in each step."""
        size = manager.block_size
        for row, start in starts.items():
            if start % size and row in new_rows:
                assert self._read(manager, row, start).end >= start
            for block_start in range(start // size * size, row.num_computed_tokens, size):
                end = min(block_start + size, row.num_computed_tokens)
                self._blocks[_block(manager, row, end)] = Written(manager.kv_cache_group_id, row, end)
        for row in new_rows:
            first = max(0, starts[row] - window + 1) // size if window else 0
            for end in range((first + 1) * size, starts[row] + 1, size):
                assert self._read(manager, row, end).end == end

    def _read(self, manager, row, end, reach=None):
        written = self._blocks[_block(manager, row, reach or end)]
        assert written.group == manager.kv_cache_group_id
        assert written.row is row or written.row.all_token_ids[:end] == row.all_token_ids[:end]
        return written


def _block(manager, row, end):
    """The id of the block with the last of the row's first `end` tokens."""
    block = manager.req_to_blocks[row.request_id][(end - 1) // manager.block_size]
    assert not block.is_null
    return block.block_id
