"""The functions of integers in `math`, and `functools.cache`."""

import math
from typing import Any


def perm(n: Any, k: Any = None, /) -> Any:
    n, k = int(n), int(n if k is None else k)
    if n < 0 or k < 0:
        raise ValueError("the arguments must not be negative")
    product = int(k <= n)
    for factor in range(n - k + 1, n + 1 if k <= n else 0):
        product *= factor
    return product


def factorial(n: Any, /) -> Any:
    return perm(n)


def comb(n: Any, k: Any, /) -> Any:
    n, k = int(n), int(k)
    if n < 0 or k < 0:
        raise ValueError("the arguments must not be negative")
    count = int(k <= n)
    for i in range(1, min(k, n - k) + 1):  # it divides first, so that only a result can overflow
        shared = math.gcd(count, i)
        count = count // shared * ((n - i + 1) // (i // shared))
    return count


def cache(function: Any, /) -> Any:
    results = {}

    def cached(*args: Any) -> Any:
        if args not in results:
            results[args] = function(*args)
        return results[args]

    return cached


def lru_cache(maxsize: Any = 128, typed: Any = False) -> Any:
    """It forgets nothing."""
    return cache(maxsize) if callable(maxsize) else cache
