"""The same work in plain PyTorch: as the paper writes it, as an expert would tune it, and with our algorithm."""

import copy
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import nn

from ppmn_fast.inference.encoding import SIDES
from ppmn_fast.inference.scorer import Scorer
from ppmn_fast.kernels import fourier
from ppmn_fast.ops.color_texture_maps import pixel_channels
from ppmn_fast.ops.pyramid_conv2d import reference


def histograms_by_bincount(images):
    """The fastest form found for a CPU."""
    count, _, height, width = images.shape
    rows, columns = height // 4 + 1, width // 4 + 1
    channels = F.pad(pixel_channels(images, 3), (2, 2, 2, 2), value=64)
    cells = torch.arange(4 * rows)[:, None] // 4 * columns + torch.arange(4 * columns) // 4
    slots = channels + 65 * (cells + torch.arange(count).view(-1, 1, 1, 1) * rows * columns).int()
    return _windows(
        torch.bincount(slots.flatten(), minlength=count * rows * columns * 65).view(count, rows, columns, 65)[..., :64]
    )


_compiled_histograms = torch.compile(histograms_by_bincount, dynamic=False)


@torch.library.custom_op("peers::histograms", mutates_args=())
def _histograms_apart(images: torch.Tensor) -> torch.Tensor:
    return _compiled_histograms(images).permute(0, 2, 3, 1).contiguous()


_histograms_apart.register_fake(lambda images: images.new_empty(len(images), 40, 20, 64, dtype=torch.float32))


def histograms_in_a_model(images):
    """bincount would break a compiled model's graph, so there it is an op that is compiled on its own."""
    if images.is_cuda:
        return histograms_by_comparison(images)
    if torch.compiler.is_compiling():
        return _histograms_apart(images).permute(0, 3, 1, 2)
    return histograms_by_bincount(images)


def histograms_by_comparison(images):
    """The form that torch.compile fuses best."""
    channels, each = (
        F.pad(pixel_channels(images, 3).byte(), (2, 2, 2, 2), value=255),
        torch.arange(64, device=images.device),
    )
    hits = channels[:, (each // 8).clamp(max=6)] == each[:, None, None]
    return _windows(hits.unflatten(3, (-1, 4)).unflatten(2, (-1, 4)).sum((3, 5), dtype=torch.int32).permute(0, 2, 3, 1))


def _windows(cells):
    return ((cells[:, 1:, 1:] + cells[:, :-1, 1:] + cells[:, 1:, :-1] + cells[:, :-1, :-1]) / 64).permute(0, 3, 1, 2)


def histograms_by_scikit_image(images):
    from skimage.filters.rank import windowed_histogram

    footprint = torch.ones(8, 8).numpy()
    return [
        windowed_histogram((plane - 8 * k).byte().numpy(), footprint, n_bins=8 if k < 6 else 16)[1::4, 1::4]
        for planes in pixel_channels(images, 3)
        for k, plane in enumerate(planes)
    ]


def library_conv(x, weight, bias, rate=1):
    return F.conv2d(x, weight, bias, 1, rate * (weight.shape[2] // 2), rate)


def conv_by_product(x, weight, bias, rate=1):
    """One matrix product over shifted copies, which on some CPUs beats oneDNN for wide layers on small maps."""
    (height, width), size = x.shape[2:], weight.shape[2]
    x = x.permute(0, 2, 3, 1)
    if size > 1:
        x, shifts = F.pad(x, (0, 0, *[rate * (size // 2)] * 4)), range(0, size * rate, rate)
        x = torch.cat([x[:, i : i + height, j : j + width] for i in shifts for j in shifts], 3)
    return F.linear(x, weight.permute(0, 2, 3, 1).flatten(1), bias).permute(0, 3, 1, 2)


CONVS = library_conv, conv_by_product


def pyramid(x, weights, biases, rates, conv=library_conv):
    return torch.cat([conv(x, w, b, r) for w, b, r in zip(weights, biases, rates)], 1)


def _small_maps_by_product(sources, weights, biases, rates, stride=1):
    if stride > 1 or not 1 < sources[0].shape[2] * sources[0].shape[3] <= 50:
        return reference(sources, weights, biases, rates, stride)
    x = torch.cat(sources, 1) if len(sources) > 1 else sources[0]
    return (
        pyramid(x, weights, biases, rates, conv_by_product)
        if rates[1:]
        else conv_by_product(x, *weights, *biases, *rates)
    )


class ByProduct(nn.Module):
    """Runs something that uses `backend="reference"`, with `conv_by_product` on its 10x5 maps."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *arguments):
        with patch("ppmn_fast.ops.pyramid_conv2d.reference", _small_maps_by_product):
            return self.inner(*arguments)


def with_each_conv(forms):
    return [*forms, *map(ByProduct, forms)]


def pool(x, size):
    return F.max_pool2d(x, size, 2, ceil_mode=True).relu()


def head_as_written(head, a, b):
    """Every pair through the whole head."""
    pairs = torch.cat([a.repeat_interleave(len(b), 0), b.repeat(len(a), 1, 1, 1)], 1)
    return pool(head.fuse(pyramid(pairs, *head.branches.arguments()).relu()), head.pool)


def project(head, a, b, conv):
    weights, biases, rates = head.branches.arguments()
    for_a, for_b = zip(*(w.chunk(2, 1) for w in weights))
    return pyramid(a, for_a, biases, rates, conv), pyramid(b, for_b, [None] * len(rates), rates, conv)


def fuse(a, b, weight, bias, size, conv):
    """Projected maps to pooled ones, in channels-last throughout."""
    hidden = (a.permute(0, 2, 3, 1)[:, None] + b.permute(0, 2, 3, 1)).relu().flatten(0, 1).permute(0, 3, 1, 2)
    return pool(conv(hidden, weight, bias), size)


def head_factored(head, a, b, conv):
    return fuse(*project(head, a, b, conv), head.fuse.weight, head.fuse.bias, head.pool, conv)


class Encoder(nn.Module):
    """A frozen model's `encode` as a module, whose weights torch.compile can fold and pack."""

    def __init__(self, frozen):
        super().__init__()
        self.frozen = frozen

    def forward(self, images):
        encoding = Scorer.encode_batch(self.frozen, images, SIDES)
        return *encoding.probe, *encoding.gallery, encoding.evidence, encoding.embedding


class Matcher(nn.Module):
    """The same for `score`, on the tensors of encodings like `a` and `b`."""

    def __init__(self, frozen, a, b):
        super().__init__()
        self.frozen, self.a, self.b = frozen, a, b

    def forward(self, probes, gallery):
        return Scorer.score_all(self.frozen, self.a.with_tensors(probes), self.b.with_tensors(gallery))


def as_exported(encoding, side):
    """The exported matcher's inputs for one side."""
    evidence = encoding.evidence[:, None, None, None].expand(-1, 1, 10, 5)
    maps = torch.cat([*(x.float() for x in getattr(encoding, side)), evidence], 1).contiguous()
    return [maps, encoding.embedding] if encoding.embedding.numel() else [maps]


class SpectralFusion:
    """Our transform with no custom kernel. `transform` is the weights' step, which inference takes once."""

    def __init__(self, like):
        self.into, self.taps, self.out_of = (torch.tensor(t.dense()).to(like) for t in fourier.transforms(10, 5, 1)[:3])

    def transform(self, weight):
        return (self.taps @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(-1, weight.shape[1], len(weight))

    def __call__(self, a, b, weights, bias, size):
        a, b = (x.flatten(2).permute(2, 0, 1) for x in (a, b))
        spectra = (self.into @ (a[:, :, None] + b[:, None]).relu().reshape(50, -1)).view(len(weights), -1, a.shape[2])
        out = (self.out_of @ (spectra @ weights).flatten(1)).view(10, 5, -1, len(bias)).permute(2, 3, 0, 1)
        return (
            F.max_pool2d(out.contiguous(memory_format=torch.channels_last), size, 2, ceil_mode=True)
            + bias[:, None, None]
        ).relu()


class SpectralMatcher(nn.Module):
    """A one-stream model with the paper's head, from projected maps to logits [Q, G]."""

    def __init__(self, model, dtype):
        super().__init__()
        self.model = copy.deepcopy(model).to(dtype)
        (self.stream,) = self.model.each_stream()
        self.fusion = SpectralFusion(self.stream.fc6.weight)
        self.weights = self.fusion.transform(self.stream.matching.fuse.weight)

    def forward(self, probes, gallery):
        head = self.stream.matching
        fused = self.fusion(probes[0], gallery[0], self.weights, head.fuse.bias, head.pool)
        logits = self.model.classifier([self.stream.fc6(fused.permute(0, 2, 3, 1).flatten(1))])
        return logits.float().diff().view(len(probes[0]), -1)
