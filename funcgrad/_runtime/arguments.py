"""Checks of the kinds of argument that many calls take."""

import math
import numbers

import torch


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} is {value!r}. Pass an int of {least} or more.")


def check_tolerance(tol: object) -> None:
    if tol is not None and not (isinstance(tol, numbers.Real) and 0 < float(tol) < math.inf):
        raise ValueError(f"tol is {tol!r}. Pass a positive number, or None.")


def check_generator(generator: object) -> None:
    if not (generator is None or isinstance(generator, torch.Generator)):
        raise TypeError(f"generator is {generator!r}. Pass torch.Generator().manual_seed(seed), or None.")


def check_chunk_size(chunk_size: int | None) -> None:
    whole = isinstance(chunk_size, numbers.Integral) and not isinstance(chunk_size, bool)
    if chunk_size is not None and not (whole and chunk_size > 0):
        raise ValueError(f"chunk_size is {chunk_size!r}. Pass a positive int, or None to choose from free memory.")


def check_max_memory(max_memory: float | None) -> None:
    if max_memory is not None and (
        isinstance(max_memory, bool) or not isinstance(max_memory, numbers.Real) or not max_memory >= 0
    ):
        raise ValueError(f"max_memory is {max_memory!r}. Pass a number of bytes, or None to choose from free memory.")
