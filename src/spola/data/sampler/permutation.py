"""The order of samples, computed from the position alone.

Checkpoints store only a position, so nothing in this file may ever change its results. It therefore uses integer
arithmetic of its own and no library's random generator.
"""

import hashlib
import math

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]

_ROUNDS = 64
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_LARGEST_NUMBERED = 20  # 20! is the last factorial below 2**63.


def _mix(x: Words) -> Words:
    """SplitMix64's finaliser: a bijection in which every input bit reaches every output bit."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _permute(counters: Words, size: int, seed: int) -> Words:
    """Maps each run of `size` counters onto range(size), by a permutation of its own.

    This is the swap-or-not shuffle of Hoang, Morris and Rogaway, which needs no power of two: each round pairs x with
    (pivot - x) mod size, and a coin that both share decides whether they trade places.
    """
    modulus = np.uint64(size)
    runs, x = np.divmod(counters, modulus)
    secret = np.uint64(int.from_bytes(hashlib.sha256(str(seed).encode()).digest()[:8], "little"))
    state = _mix(_mix(runs + _GOLDEN) ^ secret)
    for _ in range(_ROUNDS):
        state = state + _GOLDEN
        key = _mix(state)
        partner = (key % modulus + modulus - x) % modulus
        x = np.where(_mix(key ^ (np.maximum(x, partner) + np.uint64(1)) * _GOLDEN) >> np.uint64(63), partner, x)
    return x


def _numbered_order(number: int, size: int) -> list[int]:
    """One of the size! orders of range(size)."""
    left, order = list(range(size)), []
    while left:
        number, index = divmod(number, len(left))
        order.append(left.pop(index))
    return order


def shuffled_ids(positions: Words, num_samples: int, seed: int) -> list[int]:
    """The sample at each position of the stream."""
    if num_samples > _LARGEST_NUMBERED:
        return list(_permute(positions, num_samples, seed).tolist())
    # Independent draws would repeat an order of so few samples. Shuffle the orders instead: each comes once in n!.
    epochs, places = np.divmod(positions, np.uint64(num_samples))
    numbers = _permute(epochs, math.factorial(num_samples), seed).tolist()
    orders = {number: _numbered_order(number, num_samples) for number in set(numbers)}
    return [orders[number][place] for number, place in zip(numbers, places.tolist(), strict=True)]
