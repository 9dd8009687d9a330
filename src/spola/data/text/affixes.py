"""What two long texts have in common, found by comparing halves, which is far faster than a loop over characters."""


def common_prefix(first: str, second: str) -> int:
    """The length of the start that both share."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first.startswith(second[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low


def common_suffix(first: str, second: str) -> int:
    """The length of the end that both share."""
    length = min(len(first), len(second))
    return common_prefix(first[len(first) - length :][::-1], second[len(second) - length :][::-1])
