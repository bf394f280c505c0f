"""Checks of the arguments that bound the memory of a call."""

import numbers


def check_chunk_size(chunk_size: int | None) -> None:
    whole = isinstance(chunk_size, numbers.Integral) and not isinstance(chunk_size, bool)
    if chunk_size is not None and not (whole and chunk_size > 0):
        raise ValueError(f"chunk_size is {chunk_size!r}. Pass a positive int, or None to choose from free memory.")


def check_max_memory(max_memory: float | None) -> None:
    if max_memory is not None and (
        isinstance(max_memory, bool) or not isinstance(max_memory, numbers.Real) or not max_memory >= 0
    ):
        raise ValueError(f"max_memory is {max_memory!r}. Pass a number of bytes, or None to choose from free memory.")
