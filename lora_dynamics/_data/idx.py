"""The IDX format of MNIST: two zero bytes, a type, the sizes, and big-endian values."""

from math import prod

import numpy as np

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: "i2", 0x0C: "i4", 0x0D: "f4", 0x0E: "f8"}


def read_idx(content: bytes) -> np.ndarray:
    if len(content) < 4 or len(content) < (header := 4 + 4 * content[3]):
        raise ValueError("it is truncated within its IDX header.")
    if content[2] not in _TYPES:
        raise ValueError(f"its IDX header has the unknown type 0x{content[2]:02X}.")
    dtype = np.dtype(_TYPES[content[2]])
    shape = tuple(np.frombuffer(content[4:header], ">u4").tolist())
    promised, present = prod(shape) * dtype.itemsize, len(content) - header
    if present != promised:
        fault = "truncated" if present < promised else "too long"
        raise ValueError(
            f"it is {fault}: its IDX header promises {promised} bytes for shape {shape}, "
            f"and {present} follow."
        )
    values = np.frombuffer(content, dtype.newbyteorder(">"), offset=header)
    return values.astype(dtype).reshape(shape)
