"""The forward pass: the loop over time inside a kernel, for any arithmetic of a step."""

from __future__ import annotations

import abc

from contract.backends.cpu.recurrences.sequences import Sequences
from contract.backends.cpu.recurrences.transition import Emit, Transition
from contract.backends.cpu.recurrences.vectors import Element
from contract.backends.llvm.builder import Function, Value
from contract.backends.llvm.memory import Pointer, store
from contract.ir.recurrence import Wanted
from semiring.algebra import Dtypes


class Forward(abc.ABC):
    """Writes a kernel. Subclasses give the arithmetic, and keep its variables for each row."""

    transition: Transition

    def __init__(self, data: Sequences, wanted: Wanted, dtypes: Dtypes) -> None:
        self.data, self.wanted = data, wanted
        self.function, self.vectors = data.function, data.vectors
        self.size, self.lanes = data.size, data.lanes
        self._history = []
        if wanted.traces_back:
            self._history = data.allocate(dtypes, data.time * data.size * data.most_rows)

    def build(self) -> Function:
        function, data = self.function, self.data
        with data.bundles():
            self.prepare()
            with data.groups() as longest:
                with data.rows(longer_than=0):
                    self.begin()
                with function.loop(1, longest) as t:
                    self.transition.begin(data.count_longer(t))
                    with data.rows(longer_than=t):
                        self.transition.multiply(*self.advance(t))
                with data.rows():
                    with function.either(data.length > 0) as otherwise:
                        self.finish()
                        otherwise()
                        self.finish_empty()
                    self._pad()
        return function

    @abc.abstractmethod
    def prepare(self) -> None:
        """Take note of a bundle's transitions."""

    @abc.abstractmethod
    def begin(self) -> None:
        """Make a row's state at time 0."""

    @abc.abstractmethod
    def advance(self, t: Value) -> tuple[list[Pointer], Emit]:
        """The matrix that leads a row into time `t`, and what makes its state from the product."""

    @abc.abstractmethod
    def finish(self) -> None:
        """Write a row's value, and trace back if paths are wanted."""

    @abc.abstractmethod
    def finish_empty(self) -> None:
        """Write the value of a row of length 0."""

    @property
    def value(self) -> list[Pointer]:
        return self.data.outputs[: len(self.data.frame.dtypes)]

    @property
    def extra(self) -> list[Pointer]:
        """The outputs that follow the value."""
        return self.data.outputs[len(self.data.frame.dtypes) :]

    def history(self, t: Value) -> list[Pointer]:
        """Where the row's state at time `t` is kept, if a later pass needs it."""
        data = self.data
        if self.wanted is Wanted.RESIDUALS:
            return [part + t * self.size for part in self.extra[: len(self.value)]]
        return [part + (data.row * data.time + t) * self.size for part in self._history]

    def keep(self, t: Value, column: Value, state: Element) -> None:
        """Store a vector of the row's state at time `t`."""
        store(self.transition.state, column, state)
        store(self.history(t), column, state)

    def _pad(self) -> None:
        function, data = self.function, self.data
        if self.wanted.traces_back:
            with function.loop(0, data.paths) as path, function.loop(data.length, data.time) as t:
                for part in self.extra:
                    part[path * data.time + t] = -1
        elif self.wanted is Wanted.MESSAGES:
            data.pad(self.extra)
        elif self.wanted is Wanted.RESIDUALS:
            data.pad(self.extra[:-1])
