"""Every rule on when a kernel pays. An `against_` function gives its reason, or None if it has no objection.

On a GPU, and with AMX, these rules only rule out what cannot win, and ops/chooser.py measures the rest.
A rule reads the batch size only outside torch.compile, where a new size would compile again.
"""

from collections.abc import Sequence
from operator import index

import torch
from torch import Tensor

from ppmn_fast._C import library, tiles
from ppmn_fast._C.products import PANEL
from ppmn_fast.kernels import fourier
from ppmn_fast.kernels.geometry import Branch, branches_of, strided
from ppmn_fast.ops.conventions import working_dtype

LARGEST_SPECTRAL_MAP = 256  # positions; the transform's cost grows faster than the map
KEPT_SPECTRUM_BYTES = 56 << 20  # a larger one is cheaper to make again than to hold
FEWEST_FROZEN_PAIRS = 8  # that repay reading a ready spectrum, which is 11 times the weights
PICTURES_IN_CACHE = 8
NARROW = "the layer is too narrow to fill the kernel's blocks"
# What an estimate must reach, for it is rough. With a backward pass it errs on the low side.
SURE_GAIN, SURE_GAIN_IN_TRAINING = 1.15, 1.05
CALL_COST = 6e6  # Python's share of a call, in products
SEPARATE_BRANCHES = 1.3  # what PyTorch loses by a call for each branch, and by joining their results
USUAL_BATCH, USUAL_SIDE = 64, 28
Shape = tuple[int, ...]  # [N, H, W, C]
Costs = dict[str, float]


def against_processor(op: str, backend: str, dtype: torch.dtype) -> str | None:
    if backend != "cpp" or op not in ("pyramid_conv2d", "fuse_pairs") or dtype == torch.int8:
        return None
    if library.instruction_set() == "portable" and "neon" not in library.cpu_features():
        return "this processor has no vector build, so PyTorch's products are faster"
    return None


@torch.compiler.assume_constant_result
def is_measured(backend: str, dtype: torch.dtype) -> bool:
    """Whether only a race can tell. AMX units speed up PyTorch's products, and not ours."""
    return backend == "triton" or (backend == "cpp" and dtype == torch.bfloat16 and "amx" in library.cpu_features())


def computes_in_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and "bfloat16" in library.cpu_features()


def _is_narrow(weight: Tensor) -> bool:
    return bool(weight.shape[0] < 48 or weight.shape[1] < 32)


def against_weights(weights: Sequence[Tensor]) -> str | None:
    """Of a convolution, whatever its input."""
    if weights[0].shape[2] == 1:
        return "a 1x1 convolution is one product, which PyTorch does as fast"
    return NARROW if any(_is_narrow(weight) for weight in weights) else None


def against_convolution(sources: Sequence[Tensor], weights: Sequence[Tensor], rates: Sequence[int]) -> str | None:
    """`sources` count as joined on channels."""
    x, (height, width) = sources[0], sources[0].shape[2:]
    if reason := against_weights(weights):
        return reason
    if x.is_cuda:
        return "cuDNN is as fast where there is little padding to skip" if min(height, width) > 2 * max(rates) else None
    if is_measured("cpp", working_dtype(x)):
        return None
    images, height, width = _sizes_to_plan_for(x)
    trains = torch.is_grad_enabled() and any(one.requires_grad for one in (*sources, *weights))
    # Compiled code may hold sizes as symbols, and `index` makes them constants.
    shape = tuple(index(size) for size in (images, height, width, weights[0].shape[1]))
    branches = tuple(tuple(index(size) for size in branch) for branch in branches_of(weights, rates))
    is_planar = not x.is_contiguous(memory_format=torch.channels_last)
    gain = _expected_gain(branches, shape, working_dtype(x), len(sources) > 1, is_planar, trains)
    if gain < (SURE_GAIN_IN_TRAINING if trains else SURE_GAIN):
        return "no algorithm saves enough work on this input to be sure of a gain"
    return None


def _sizes_to_plan_for(x: Tensor) -> tuple[int, int, int]:
    """Images, height and width. Compiled code takes usual ones where it is to serve any."""
    images, _, height, width = x.shape
    if not torch.compiler.is_compiling():
        return max(images, 1), height, width
    from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import

    is_fixed = has_static_value(height) and has_static_value(width)
    return (USUAL_BATCH, height, width) if is_fixed else (USUAL_BATCH, USUAL_SIDE, USUAL_SIDE)


def against_packed_convolution(weights: Sequence[Tensor], stride: int, dtype: torch.dtype) -> str | None:
    if is_measured("triton" if weights[0].is_cuda else "cpp", dtype) and (stride > 1 or weights[0].shape[2] == 1):
        return "PyTorch is as fast where there is no arithmetic to skip"
    return None


def against_fusion(weight: Tensor) -> str | None:
    return NARROW if _is_narrow(weight) else None


def against_norm_pool(x: Tensor) -> str | None:
    if torch.compiler.is_compiling() or x.numel() >= 1 << 20:
        return None
    return "there are too few values to repay the call"


def against_norm_peaks(x: Tensor, weight: Tensor) -> str | None:
    outputs, channels = weight.shape[:2]
    if 2 * channels > outputs:
        return "the input has too many channels for its own products to be cheaper"
    if torch.compiler.is_compiling() or x.numel() // channels >= 2 * outputs:
        return None
    return "there are too few positions to repay the products among the weights"


def against_code_products(rows: int, single_probes: int) -> str | None:
    """Of an 8-bit copy of an index's embeddings. `single_probes` counts the searches that could have used one."""
    if rows <= 1 << 16:
        return "there are too few embeddings to repay a rough pass"
    return "one search does not repay the copy" if single_probes < 2 else None


def pools_in_parts(x: Tensor) -> bool:
    """Whether a frozen convolution and its pool take a few pictures at a time, so that large maps stay in the cache."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or x.is_cuda:
        return False
    return x.shape[2] * x.shape[3] >= 1000 and len(x) > PICTURES_IN_CACHE


def _tile_products(branch: Branch, height: int, width: int, dtype: torch.dtype) -> int:
    each = tiles.products(dtype, narrow=width <= tiles.STEP * branch.rate)
    return each * tiles.count(height, width, branch.rate)


# A cost is the time for one map, in units of one tap of the direct algorithm. Its constants are fitted to timings.
def _tiles_cost(branch: Branch, shape: Shape, dtype: torch.dtype, ready: bool) -> float:
    images, height, width, channels = shape
    transforms = {4: 22, 2: 32, 1: 40}[dtype.itemsize] * (1 / channels + 1 / branch.width)
    weights = {4: 5, 2: 3, 1: 0}[dtype.itemsize] if ready else {4: 30, 2: 55}[dtype.itemsize]
    return _tile_products(branch, height, width, dtype) * (1 + transforms) + tiles.products(dtype) * weights / images


def _spectral_cost(backend: str, branch: Branch, shape: Shape, dtype: torch.dtype, ready: bool) -> float:
    images, height, width, channels = shape
    if height * width > LARGEST_SPECTRAL_MAP or dtype == torch.int8:
        return float("inf")
    (products, transform), half = fourier.cost(height, width, branch.rate), dtype.itemsize == 2
    narrowness = 1 / channels + 1 / branch.width
    if backend == "cpp":
        weights = 12 if ready else 80 if half else 26
        return products * (1 + weights / images) + (9 if half else 5) * transform * narrowness
    # A dense transform must fit in registers. In float32 cuBLAS is exact by default, where cuDNN has TF32.
    if not half or height * width > 64 or products > 128:
        return float("inf")
    return products * (1 + (300 if ready else 600) / images + 300 * narrowness)


def _phases_cost(branch: Branch, shape: Shape, dtype: torch.dtype) -> float:
    """Of the spectral algorithm on each phase of a map that is too large for it, with the copies in and out."""
    images, height, width, channels = shape
    count, rows, columns = branch.rate**2, strided(height, branch.rate), strided(width, branch.rate)
    each = _spectral_cost("cpp", branch._replace(rate=1), (count * images, rows, columns, channels), dtype, False)
    return count * (each + 60 * rows * columns * (1 / channels + 1 / branch.width))


def _costs(backend: str, branch: Branch, shape: Shape, dtype: torch.dtype, frozen: bool, joined: bool) -> Costs:
    """Of each algorithm but the direct one that can run this branch."""
    if (branch.size, branch.stride) != (3, 1):
        return {}
    costs = {"spectral": _spectral_cost(backend, branch, shape, dtype, frozen and keeps_spectrum(branch, shape, dtype))}
    if backend == "cpp" and not joined and min(shape[3], branch.width) >= 32:
        costs["tiles"] = _tiles_cost(branch, shape, dtype, frozen)
    if backend == "cpp" and not frozen and shape[1] * shape[2] > LARGEST_SPECTRAL_MAP:
        costs["phases"] = _phases_cost(branch, shape, dtype)
    return costs


@torch.compiler.assume_constant_result
def _expected_gain(
    branches: Sequence[Shape], shape: Shape, dtype: torch.dtype, joined: bool, is_planar: bool, trains: bool
) -> float:
    """PyTorch's time over ours on a CPU. oneDNN skips most taps on padding too, but not in its gradients."""
    images, height, width, channels = shape
    is_avx2 = library.instruction_set() == "avx2"
    if is_avx2 and not trains and images * height * width < 100:
        return 1  # both sides mostly pack the weights
    ours, theirs = CALL_COST / (images * channels), 0.0
    pyramid = [Branch(*one) for one in branches]
    # PyTorch packs weights on every call too, which is slow once they outgrow the cache.
    their_packing = 130 if channels * sum(one.width * one.size**2 for one in pyramid) > 4e6 else 10
    # With AVX2 the products are slower, so the trips to memory weigh less.
    beside_products = 0.5 if is_avx2 else 1
    for branch in pyramid:
        real, taps = branch.real_taps(height, width), branch.size**2
        used = library.compute_dtype(dtype, channels, branch.width)
        costs = _costs("cpp", branch, shape, used, False, joined)
        products = min([real, *costs.values()])
        # The spectral algorithm's cost already holds its trips over maps, which are small.
        trips = 0 if products == costs.get("spectral") else 80
        if is_planar:
            trips += 70
        if used != library.compute_dtype(dtype):  # an odd depth takes float32
            products *= 2
        traffic = trips * height * width * (1 / channels + 1 / branch.width)
        columns = branch.width + -branch.width % (PANEL // 2)
        ours += columns * products + branch.width * (80 * taps / images + beside_products * traffic)
        padding = taps * height * width - real
        wasted = 0.8 * padding if trains else 0.25 * min(padding, real)
        theirs += branch.width * (real + wasted + their_packing * taps / images)
    return theirs / ours * (SEPARATE_BRANCHES if len(pyramid) > 1 else 1)


def keeps_spectrum(branch: Branch, shape: Shape, dtype: torch.dtype) -> bool:
    """Whether a frozen layer holds its weights' spectrum between calls."""
    products, _ = fourier.cost(shape[1], shape[2], branch.rate)
    return products * shape[3] * branch.width * dtype.itemsize <= KEPT_SPECTRUM_BYTES


def spectral_pays(backend: str, branch: Branch, shape: Shape, dtype: torch.dtype, ready: bool = False) -> bool:
    """Against the direct algorithm. `ready` is whether the weights are transformed already."""
    if (branch.size, branch.stride) != (3, 1):
        return False
    return _spectral_cost(backend, branch, shape, dtype, ready) < 0.85 * branch.real_taps(*shape[1:3])


def algorithm_for(backend: str, branch: Branch, shape: Shape, dtype: torch.dtype, frozen: bool, joined: bool) -> str:
    """The cheapest of "direct", "padded", "spectral", "phases" and "tiles". `joined` is whether there are two inputs.

    In int8 it does not depend on the batch, so that a picture's result does not either.
    """
    plain = "padded" if dtype == torch.int8 or (frozen and backend == "cpp" and shape[3] < 16) else "direct"
    costs = {plain: 0.85 * branch.real_taps(*shape[1:3])} | _costs(backend, branch, shape, dtype, frozen, joined)
    return min(costs, key=costs.__getitem__)


@torch.compiler.assume_constant_result
def fewest_fused_pairs(
    backend: str, weight_shape: Shape, height: int, width: int, dtype: torch.dtype, frozen: bool = False
) -> float:
    """From how many pairs up the fusion layer's own kernels beat a convolution of the pairs' hidden maps."""
    outputs, channels, size, _ = weight_shape
    if size == 1:
        return 1
    for count in (1, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512):
        if spectral_pays(backend, Branch(1, size, 0, outputs), (count, height, width, channels), dtype):
            return min(count, FEWEST_FROZEN_PAIRS) if frozen else count
    return float("inf")


def fusion_races(backend: str, size: int, dtype: torch.dtype) -> tuple[bool, int]:
    """Whether PyTorch's products are a candidate for a fusion layer, and how many shapes of Triton's blocks are."""
    return backend == "cpp" and size == 3, 3 if size == 1 and dtype != torch.float32 else 1
