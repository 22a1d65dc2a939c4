"""Cutting a job into parts."""


def spans(length: int, most: int) -> list[slice]:
    """Nearly equal parts of range(length), each of at most `most`."""
    if length == 0:
        return []
    parts = -(-length // max(most, 1))
    size = -(-length // parts)
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]
