"""Node names as ranges: n0, n1, n2 and n5 are n[0-2,5]."""

import re
from collections.abc import Iterable
from itertools import groupby


def fold(names: Iterable[str]) -> str:
    families: dict[tuple[str, str], list[str]] = {}
    for name in dict.fromkeys(names):
        match = re.fullmatch(r"(.*?)([0-9]{1,9})([^0-9]*)", name, re.DOTALL)
        prefix, digits, suffix = match.groups() if match else (name, "", "\0")
        families.setdefault((prefix, suffix), []).append(digits)
    return ",".join(_family(*affixes, numbers) for affixes, numbers in families.items())


def _family(prefix: str, suffix: str, numbers: list[str]) -> str:
    if len(numbers) == 1:
        return prefix + numbers[0] + suffix.strip("\0")
    numbers = sorted(numbers, key=lambda digits: (len(digits), digits))
    padded = any(digits != str(int(digits)) for digits in numbers)
    spans = []
    for _, run in groupby(enumerate(numbers), lambda p: (int(p[1]) - p[0], padded and len(p[1]))):
        first, *rest = (digits for _, digits in run)
        spans.append(f"{first}-{rest[-1]}" if rest else first)
    return f"{prefix}[{','.join(spans)}]{suffix}"
