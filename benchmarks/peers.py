"""The same work in plain PyTorch: as the paper writes it, as an expert would tune it, and with our algorithm."""

import copy
from functools import partial
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import nn

from ppmn_fast.kernels import spectrum
from ppmn_fast.models.parts import unit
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
    """`encode` from a model's own layers, whose weights torch.compile can fold and pack."""

    def __init__(self, model, dtype):
        super().__init__()
        self.model = copy.deepcopy(model).to(dtype)

    def forward(self, images):
        maps, projected = [stream.trunk(images) for stream in self.model.each_stream()], []
        for stream, x in zip(self.model.each_stream(), maps):
            head = stream.matching
            projected += [a := head._directions(x, len(x))[0], -a] if head.unit else head._project(x, x)
        embedding = self.model.embedding
        return projected, embedding and unit(embedding(maps), len(embedding.inputs))


class SpectralFusion:
    """Our transform with no custom kernel. `transform` is the weights' step, which inference takes once."""

    def __init__(self, like):
        self.into, self.taps, self.out_of = (torch.tensor(t.dense()).to(like) for t in spectrum.form(10, 5, 1)[:3])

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


class Matcher(nn.Module):
    """A model's layers for each pair, from projected maps to logits [Q, G]. With no `conv`, it is spectral."""

    def __init__(self, model, dtype, conv=None):
        super().__init__()
        self.streams = nn.ModuleList(
            nn.ModuleList(copy.deepcopy([s.matching.fuse, s.fc6])) for s in model.each_stream()
        )
        self.hidden, self.out = copy.deepcopy([model.classifier.hidden, model.classifier.out])
        self.to(dtype=dtype, memory_format=torch.channels_last).requires_grad_(False).eval()
        self.size, self.fuse, self.weights = (
            model.each_stream()[0].matching.pool,
            partial(fuse, conv=conv),
            [conv.weight for conv, _ in self.streams],
        )
        if conv is None:
            self.fuse = SpectralFusion(self.out.weight)
            self.weights = [self.fuse.transform(weight) for weight in self.weights]

    def forward(self, probes, gallery):
        parts = []
        for (conv, fc6), weight, a, b in zip(self.streams, self.weights, probes, gallery):
            pooled = self.fuse(a, b, weight, conv.bias, self.size).permute(0, 2, 3, 1).flatten(1)
            parts.append(F.linear(pooled, fc6.weight, fc6.bias).relu())
        x = torch.cat(parts, 1)
        for layer in self.hidden:
            x = F.linear(x, layer.weight, layer.bias).relu()
        return self.out(x).float().diff().view(len(probes[0]), -1)


def in_tiles(matcher, probes, gallery, pairs):
    """Scores a few probes at a time."""
    parts = zip(*(x.split(max(pairs // len(gallery[0]), 1)) for x in probes))
    return torch.cat([matcher(part, gallery) for part in parts])
