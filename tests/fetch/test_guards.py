"""A dataset that notes "this is loaded" before it loads must not serve what an error has left in its memory."""

import pytest

from resilient_loader import DataLoader
from tests.support.faults import Faults, corrupt, reset

ROWS = list(range(12))


class Shards:
    def __init__(self, faults):
        self.faults, self.shard, self.rows, self.cache = faults, None, None, {}

    def __len__(self):
        return len(ROWS)

    def download(self, shard):
        for row in ROWS[4 * shard : 4 * shard + 4]:
            self.faults(row)
            yield row


class NotesTheShardFirst(Shards):
    def __getitem__(self, index):
        if self.shard != index // 4:
            self.shard = index // 4
            self.rows = list(self.download(self.shard))
        return self.rows[index % 4]


class ReturnsEarly(Shards):
    def __init__(self, faults):
        super().__init__(faults)
        self.shard, self.rows = 0, ROWS[:4]

    def load(self, shard):
        if shard == self.shard:
            return
        self.shard = shard
        self.rows = list(self.download(shard))

    def __getitem__(self, index):
        self.load(index // 4)
        return self.rows[index % 4]


class FillsOnFirstUse(Shards):
    def __getitem__(self, index):
        if self.rows is None:
            self.rows = []
            for shard in range(3):
                self.rows.extend(self.download(shard))
        return self.rows[index % len(self.rows)]


class FillsACacheEntry(Shards):
    def __getitem__(self, index):
        if (shard := index // 4) not in self.cache:
            self.cache[shard] = rows = []
            rows.extend(self.download(shard))
        return self.cache[shard][index % len(self.cache[shard])]


def rows_of(dataset, **args):
    return [row for batch in DataLoader(dataset, 3, collate_fn=list, backoff=0, **args) for row in batch]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [NotesTheShardFirst, ReturnsEarly, FillsOnFirstUse, FillsACacheEntry])
def test_a_retry_loads_again(kind, workers, tmp_path):
    faults = Faults(tmp_path, {6: reset}, times=2)
    assert rows_of(kind(faults), num_workers=workers) == ROWS
    assert faults.struck() == 2


def test_a_shard_that_cannot_be_read_is_not_replaced_by_the_one_before():
    dataset = NotesTheShardFirst(Faults(None, {6: corrupt}, times=None))
    assert rows_of(dataset, on_error="skip", max_failure_rate=0.9) == ROWS[:4] + ROWS[8:]


class FailsOnce(Shards):
    def __getitem__(self, index):
        if self.shard != index:
            self.shard = index
            raise ConnectionResetError
        return index


class FailsOnceInACall(Shards):
    def __getitem__(self, index):
        if index not in self.cache:
            self.cache[index] = True
            reset()
        return index


class KnowsItsPosition(Shards):
    position = cursor = 0

    def __getitem__(self, index):
        if self.position != index:
            self.cursor = index
        self.position = index + 1
        row, self.cursor = ROWS[self.cursor], index + 1
        self.faults(index)
        return row


@pytest.mark.parametrize("kind", [FailsOnce, FailsOnceInACall, KnowsItsPosition])
def test_other_notes_stay(kind, tmp_path):
    assert rows_of(kind(Faults(tmp_path, {6: reset})), max_attempts=2) == ROWS
