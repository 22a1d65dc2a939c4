"""The device and precision that commands run in."""

import ctypes
import platform

import torch

from ppmn_fast.ops import policy
from ppmn_fast.ops.backend import first_line

PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "int8": torch.int8}


def pick_device(name: torch.device | str | None = None) -> torch.device:
    """The named device, or else a GPU if there is one."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        return torch.ones(1, device=device).device  # this launches a kernel, which a card too old for torch cannot
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(
            f"the device {name or 'cuda'!r} is not available here ({first_line(error)}); try cpu"
        ) from error


def pick_dtype(device: torch.device, precision: str = "auto") -> torch.dtype:
    if precision == "auto":
        return torch.bfloat16 if policy.computes_in_bfloat16(device) else torch.float32
    return PRECISIONS[precision]


def keep_freed_memory(most_bytes: int = 1 << 30) -> None:
    """Tells glibc to reuse large blocks, where it would unmap each tensor and fault the next one in page by page.

    This changes the whole process, so commands call it and the library does not.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, most_bytes)
        ctypes.CDLL(None).mallopt(most_mappings, 0)
