import pytest
import torch

import spola
from spola.memory import pool


@pytest.fixture(autouse=True)
def _empty_pool():
    spola.release_memory()


def test_memory_is_reused_only_once_every_view_is_gone():
    first = pool.empty((1000, 300), torch.float32)
    address, view = first.data_ptr(), first[10:].numpy()
    del first
    second = pool.empty((1000, 300), torch.float32)
    assert second.data_ptr() != address
    del view
    assert pool.empty((1010, 600), torch.bfloat16).data_ptr() == address


def test_small_result_does_not_take_a_large_block():
    address = pool.empty((8 << 20,), torch.uint8).data_ptr()
    assert pool.empty((1 << 20,), torch.uint8).data_ptr() != address


def test_idle_memory_is_bounded_and_can_be_released(monkeypatch):
    monkeypatch.setattr(pool, "_LIMIT", 5 << 20)
    results = [pool.empty((1 << 20,), torch.uint8) for _ in range(20)] + [pool.empty((6 << 20,), torch.uint8)]
    del results
    assert 4 << 20 <= spola.release_memory() <= 5 << 20
    assert spola.release_memory() == 0


def test_result_exposes_none_of_the_spare_memory():
    assert pool.empty((1 << 20,), torch.int16).untyped_storage().nbytes() == 2 << 20
