"""Gallery encodings as they are stored: float16 embeddings, and int8 maps with a scale for each channel."""

from typing import NamedTuple

import numpy as np
import torch

from ppmn_fast.inference.encoding import Encoding
from ppmn_fast.models.embedding import EMBEDDING
from ppmn_fast.models.ppmn import Network
from ppmn_fast.picture_size import MAP_HEIGHT, MAP_WIDTH


class Records(NamedTuple):
    """Arrays with a record for each picture."""

    maps: np.ndarray
    embeddings: np.ndarray
    evidence: np.ndarray

    def rows(self, which: np.ndarray | slice) -> "Records":
        return Records(*(array[which] for array in self))


class RecordFormat:
    def __init__(self, model: Network) -> None:
        self.channels = model.projected_channels()
        total = sum(self.channels)
        self.maps = np.dtype([("codes", "i1", (MAP_HEIGHT, MAP_WIDTH, total)), ("scales", "<f2", (1, 1, total))])
        self.embeddings = np.dtype([("values", "<f2", (0 if model.embedding is None else EMBEDDING,))])

    def zeros(self, count: int) -> Records:
        return Records(np.zeros(count, self.maps), np.zeros(count, self.embeddings), np.zeros(count, "<f4"))

    def packed(self, encoding: Encoding) -> Records:
        maps = torch.cat([x.permute(0, 2, 3, 1) for x in encoding.gallery], 3).float()
        scales = (maps.abs().amax((1, 2), keepdim=True) / 127).clamp(min=2**-14).half()
        records = self.zeros(len(encoding))
        records.maps["codes"] = maps.div_(scales).round_().char().cpu().numpy()
        records.maps["scales"] = scales.cpu().numpy()
        records.embeddings["values"] = encoding.embedding.half().cpu().numpy()
        records.evidence[:] = encoding.evidence.cpu().numpy()
        return records

    def unpacked(self, records: Records, device: torch.device, dtype: torch.dtype) -> Encoding:
        fields = records.maps["codes"], records.maps["scales"], records.embeddings["values"], records.evidence
        codes, scales, embedding, evidence = (torch.from_numpy(field).to(device) for field in fields)
        streams = zip(codes.split(self.channels, 3), scales.split(self.channels, 3))
        maps = tuple(part.float().mul_(scale).to(dtype).permute(0, 3, 1, 2) for part, scale in streams)
        return Encoding((), maps, embedding.float(), evidence.float())
