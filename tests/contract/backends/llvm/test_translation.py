"""Translated methods, held against the same methods in Python."""

from __future__ import annotations

import math
from dataclasses import dataclass

import pytest

from contract.backends.cpu.runtime.native import Native
from contract.backends.llvm.records import Floats, Ints, Record, floats, ints
from contract.backends.llvm.translation import Module

LIMIT = 40


@dataclass(frozen=True)
class Scale(Record):
    factor: float

    def times(self, x: float) -> float:
        return -x * self.factor


@dataclass(frozen=True)
class Sample(Record):
    count: int
    numbers: Ints
    results: Floats
    scale: Scale

    def mixed(self, start: int, offset: float) -> int:
        total, previous = 0, 1
        for i in range(start, self.count):
            x = self.numbers[i]
            if x % 3 == 0 or (i + 1 < self.count and not self.numbers[i + 1]):
                continue
            while x > 1:
                x >>= 1
                total += x.bit_count() + (x & 1 == 0)
                if total > LIMIT:
                    break
            total, previous = previous + total, total // 2
            self.results[i] += max(self.scale.times(total) / 7, -99) + min(i, offset)
            self.numbers[i] = int(self.results[i]) ^ 5
        return total

    def retyped(self) -> None:
        x = 1
        x = x / 2

    def truncated(self) -> None:
        self.numbers[0] = self.results[0]

    def listed(self) -> None:
        self.numbers[0] = len([])


def test_machine_code_agrees_with_python():
    def run(native):
        numbers = [7, 1000, 9, 5, 0, 2**40 + 1, 11, 14]
        sample = Sample(8, ints(numbers), floats(8), Scale(0.3))
        total = native(Sample.mixed, sample, 1, 5.5)
        return total, sample.numbers.tolist(), sample.results.tolist()

    compiled = Native(Sample.mixed)
    compiled.expect(math.inf)
    assert run(compiled) == run(Native(Sample.mixed))
    assert compiled._entry


@pytest.mark.parametrize(
    ("method", "message"),
    [(Sample.retyped, "x changes its type"), (Sample.truncated, "a float"), (Sample.listed, "len")],
)
def test_what_would_differ_is_refused(method, message):
    with pytest.raises((TypeError, NotImplementedError), match=message):
        Module(method)
