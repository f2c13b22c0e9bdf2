"""A plus-times step of windows and a dense operand, as XLA's own convolution."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from contract.ir.layout import Layout
from contract.ir.program import Labels

_MANY_CHANNELS = 32
"""With fewer input or output channels, a CPU kernel usually beats XLA's convolution."""


class _Slide(NamedTuple):
    window: int
    entry: int
    stride: int
    dilation: int
    padding: tuple[int, int]


class Convolution(NamedTuple):
    """A step's labels by their roles in `lax.conv_general_dilated`. Make one with `of`."""

    sizes: tuple[int, ...]
    stored: Labels
    """The label of each stored axis, or where windows slide, the one that counts them."""
    shape: tuple[int, ...]
    """The sizes of those axes."""
    slides: tuple[_Slide, ...]
    weights: Labels
    kept: Labels

    @staticmethod
    def of(
        layout: Layout, weights: Labels, kept: Labels, sizes: Sequence[int]
    ) -> Convolution | None:
        """None unless the windows are kept, and their entries are summed against the weights."""
        stored, slides = [], []
        for axis, whole in zip(layout.coordinates, layout.whole_labels(sizes)):
            index = axis.index
            if axis.size == 1 and index.span(sizes) == (0, 0):
                continue
            if whole is not None:
                stored.append((whole, axis.size))
                continue
            windows = [k for k in index.labels if k in kept and k not in weights]
            entries = [k for k in index.labels if k not in kept and k in weights]
            if not len(windows) == len(entries) == len(index.labels) / 2 == 1:
                return None
            padding = -index.start, index.span(sizes)[1] + 1 - axis.size
            if min(padding) <= -axis.size:  # This is a block of windows that hold only padding.
                return None
            (window,), (entry,) = windows, entries
            stored.append((window, axis.size))
            slides.append(_Slide(window, entry, index.step(window), index.step(entry), padding))
        labels = [*(label for label, _ in stored), *(slide.entry for slide in slides)]
        if layout.conditions or not slides or len(set(labels)) < len(labels):
            return None
        own, shape = zip(*stored)
        return Convolution(tuple(sizes), own, shape, tuple(slides), weights, kept)

    @property
    def is_padded(self) -> bool:
        return any(max(slide.padding) > 0 for slide in self.slides)

    @property
    def channels(self) -> tuple[Labels, Labels, Labels]:
        """The labels of the groups, of a group's input channels and of its output channels."""
        shared = [k for k in self.stored if k in self.weights]
        return (
            tuple(k for k in shared if k in self.kept),
            tuple(k for k in shared if k not in self.kept),
            tuple(k for k in self.weights if k in self.kept and k not in shared),
        )

    def beats_cpu_kernels(self, dtype: np.dtype) -> bool:
        """True where XLA has a tuned routine on CPU, for the gradients too.

        Elsewhere it can take over ten times as long as a kernel, as the `windows` benchmarks show.
        """
        groups, *widths = (math.prod(self.sizes[k] for k in own) for own in self.channels)
        if groups > 1 or min(widths) < _MANY_CHANNELS:
            return False
        strides = [slide.stride for slide in self.slides]
        return strides == [1, 1] if dtype == np.float64 else len(strides) <= 2

    def __call__(self, x: Any, weights: Any, precision: Any) -> jax.Array:
        """The result, with the axes `kept`."""
        groups, inward, outward = self.channels
        windows, entries, strides, dilations, padding = zip(*self.slides)
        batch = tuple(k for k in self.stored if k not in windows + groups + inward)

        def grouped(array: Any, labels: Labels, parts: Sequence[Labels]) -> Any:
            size = dict(zip(labels, array.shape))
            array = array.transpose([labels.index(k) for part in parts for k in part])
            return array.reshape([math.prod(size[k] for k in part) for part in parts])

        x = grouped(x.reshape(self.shape), self.stored, [batch, *zip(windows), groups + inward])
        for axis, (low, high) in enumerate(padding, 1):  # XLA can misread a negative padding.
            x = lax.slice_in_dim(x, max(-low, 0), x.shape[axis] + min(high, 0), axis=axis)
        last = len(windows) + 1
        channels_last = 0, last, *range(1, last)
        result = lax.conv_general_dilated(
            x,
            grouped(weights, self.weights, [*zip(entries), inward, groups + outward]),
            strides,
            [(max(low, 0), max(high, 0)) for low, high in padding],
            rhs_dilation=dilations,
            dimension_numbers=lax.ConvDimensionNumbers(
                channels_last, (last, last - 1, *range(last - 1)), channels_last
            ),
            feature_group_count=math.prod(self.sizes[k] for k in groups),
            precision=precision,
        )
        order = batch + windows + groups + outward
        result = result.reshape([self.sizes[k] for k in order])
        return result.transpose([order.index(k) for k in self.kept])


def mended(result: Any, is_wrong: Any, exactly: Callable[..., Any], arrays: Sequence[Any]) -> Any:
    """`result`, or `exactly(*arrays)` if it is wrong.

    The quick way stays outside the branch, in which a convolution's gradient would be slow.
    """
    # Without a checkpoint, the usual branch would fill the residuals of this one with zeros.
    rare = jax.checkpoint(lambda _, *own: exactly(*own), prevent_cse=False)
    return lax.cond(is_wrong, rare, lambda result, *_: result, result, *arrays)
