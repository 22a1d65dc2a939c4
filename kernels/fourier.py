"""A zero-padded 3x3 convolution as few matrix products: 98 for 450 on a 10x5 map.

On an axis of n samples it is a circular convolution of length n + 1, which the real DFT turns into one product for
each frequency. A dilated convolution is a plain one on each phase. Every transform is a chain of sparse matrices:
the CPU runs the chain, and the GPU its product.
"""

from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import product
from typing import NamedTuple

import numpy as np

# x * w = 4/3 * sum(Re(x * t) * Re(w * t) * t) over the cube roots of unity t: three real products for a complex one,
# with two thirds of the rounding variance of Gauss's form.
THIRDS = np.exp(2j * np.pi * np.arange(3) / 3)


@dataclass(frozen=True, eq=False)
class Transform:
    """A linear map across positions; the first stage is applied first."""

    stages: tuple[np.ndarray, ...]

    @property
    def rows(self) -> int:
        return len(self.stages[-1])

    def dense(self) -> np.ndarray:
        return reduce(lambda so_far, stage: stage @ so_far, self.stages)

    def scaled(self, factor: float) -> "Transform":
        return Transform((self.stages[0] * factor, *self.stages[1:]))

    def transposed(self) -> "Transform":
        return Transform(tuple(stage.T for stage in reversed(self.stages)))

    def gain(self) -> float:
        """A power of two that no output can exceed, for inputs of at most 1."""
        return 2.0 ** np.ceil(np.log2(np.abs(self.dense()).sum(1).max()) - 1e-9)


class Transforms(NamedTuple):
    """conv(x, w) = output(input(x) * weight(w)), and the transforms that carry its gradients."""

    input: Transform
    weight: Transform
    output: Transform
    output_grad: Transform
    input_grad: Transform
    weight_grad: Transform


class _Mode(NamedTuple):
    """One frequency of one phase of an axis."""

    picks: np.ndarray  # its complex value, from the axis's real transform
    response: np.ndarray  # its complex weight, from the three taps
    period: int
    is_complex: bool


def _periods(length: int, rate: int) -> list[int]:
    # A lone sample meets only the centre tap, so it needs no padding.
    samples = (len(range(phase, length, rate)) for phase in range(min(rate, length)))
    return [count + (count > 1) for count in samples]


def _axis(length: int, rate: int) -> tuple[np.ndarray, list[_Mode]]:
    periods = _periods(length, rate)
    matrix, unit = np.zeros((sum(periods), length)), np.eye(sum(periods))
    modes, row = [], 0
    for phase, period in enumerate(periods):
        for frequency in range(period // 2 + 1):
            turn, is_complex = 2j * np.pi * frequency / period, 2 * frequency % period != 0
            wave = np.exp(-turn * np.arange(len(range(phase, length, rate))))
            matrix[row : row + 1 + is_complex, phase::rate] = [wave.real, wave.imag][: 1 + is_complex]
            picks = unit[row] + 1j * unit[row + 1] if is_complex else unit[row]
            response = np.exp(turn * np.arange(-1, 2)) if period > 1 else np.array([0, 1, 0])
            modes.append(_Mode(picks, response, period, is_complex))
            row += 1 + is_complex
    return matrix, modes


@lru_cache(maxsize=256)
def cost(height: int, width: int, rate: int) -> tuple[int, int]:
    """The matrix products of one map, and about how many multiply-adds one channel's transform takes."""
    down, across = _periods(height, rate), _periods(width, rate)
    products = sum((3 * a * b - (2 - a % 2) * (2 - b % 2)) // 2 for a, b in product(down, across))
    return products, sum(down) * sum(across) * (max(down) + max(across)) + 5 * products


@lru_cache(maxsize=32)
def transforms(height: int, width: int, rate: int) -> Transforms:
    (down, row_modes), (across, column_modes) = _axis(height, rate), _axis(width, rate)
    inputs, outputs, mixes = [], [], []
    responses: list[np.ndarray] = []
    for u, v in product(row_modes, column_modes):
        for side in (np.asarray, np.conj)[: 1 + (u.is_complex and v.is_complex)]:
            picks, response = np.kron(u.picks, side(v.picks)), np.kron(u.response, side(v.response))
            is_complex = u.is_complex or v.is_complex
            scale = (8 / 3 if is_complex else 1) / (u.period * v.period)
            for turn in THIRDS[: 3 if is_complex else 1]:
                inputs.append((picks * turn).real)
                outputs.append(scale * (picks.conj() * turn).real)
                mixes.append((len(responses), turn))
            responses += [response.real, response.imag]

    mix = np.zeros((len(mixes), len(responses)))
    for row, (column, turn) in enumerate(mixes):
        mix[row, column : column + 2] = turn.real, -turn.imag
    # Responses are even or odd about the centre tap, so sums and differences of opposite taps halve their cost.
    fold = np.eye(9) * [-1, -1, -1, -1, 0, 1, 1, 1, 1] + np.eye(9)[::-1]
    weight = Transform((fold, np.array(responses) @ np.linalg.inv(fold), mix))
    grid = np.kron(np.eye(height), across), np.kron(down, np.eye(len(across)))
    into, out_of = Transform((*grid, np.array(inputs))), Transform((*grid, np.array(outputs)))

    # No spectrum exceeds the maps that it came from, so float16 does not overflow early.
    into, out_of = into.scaled(1 / into.gain()), out_of.scaled(into.gain())
    gain = out_of.gain()
    back = into.transposed().scaled(gain), weight.transposed().scaled(gain)
    return Transforms(into, weight, out_of.transposed(), out_of.scaled(1 / gain), *back)
