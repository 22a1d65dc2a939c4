"""The device and precision that commands run in."""

import ctypes
import platform

import torch

from ppmn_fast._C.library import cpu_features


def pick_device(name: torch.device | str | None = None) -> torch.device:
    """The named device, or else a GPU if there is one."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"the device {name!r} is not available here; try cpu or cuda") from error


def pick_dtype(device: torch.device, precision: str = "auto") -> torch.dtype:
    if precision == "auto":
        native = torch.cuda.get_device_capability(device) >= (8, 0) if device.type == "cuda" else False
        precision = "bf16" if native or (device.type == "cpu" and "bfloat16" in cpu_features()) else "fp32"
    return {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[precision]


def keep_freed_memory(most_bytes: int = 1 << 30) -> None:
    """Tells glibc to reuse large blocks, where it would unmap each tensor and fault the next one in page by page.

    This changes the whole process, so commands call it and the library does not.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, most_bytes)
        ctypes.CDLL(None).mallopt(most_mappings, 0)
