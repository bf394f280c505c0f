"""The process's locks, listed so that a thread can release any that an interrupt has left it holding."""

import threading

_locks: list["threading.RLock"] = []


def new_lock() -> "threading.RLock":
    """A reentrant lock that lasts as long as the process."""
    lock = threading.RLock()
    _locks.append(lock)
    return lock


def held() -> list["threading.RLock"]:
    """The locks that this thread holds."""
    return [lock for lock in _locks if lock._is_owned()]  # type: ignore[attr-defined]


def release_all_but(kept: list["threading.RLock"]) -> None:
    while extra := [lock for lock in held() if lock not in kept]:
        extra[0].release()
