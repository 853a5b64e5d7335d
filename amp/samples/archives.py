"""numpy's .npy and .npz files. Their headers are checked before anything is allocated, and nothing is unpickled."""

from __future__ import annotations

import math
import tokenize
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from numpy.lib import format as npy

from amp import files
from amp.model.formats import Array

MAX_BYTES = 1 << 30
"""What a sample may unpack to, unless its file is as large."""

UNNAMED = "arr_0"
"""numpy's name for an array that was saved without one."""

_PICKLED = "not plain arrays, and amp unpickles nothing"


def member_name(sequence: str, index: int) -> str:
    """The name under which an .npz holds one tensor of an input that is a sequence."""
    return f"{sequence}[{index}]"


def write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    """numpy's own `savez` takes the names as keywords, so it cannot save an input called `file`."""
    with files.draft(path) as (temporary, file):
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                    npy.write_array(member, array, allow_pickle=False)
        files.complete(file)
        temporary.replace(path)


def read_arrays(file: IO[bytes], size: int) -> dict[str, Array]:
    """The arrays of an .npy or .npz file of `size` bytes. Raises ValueError with the cause."""
    is_zip = file.read(2) == b"PK"
    file.seek(0)
    if not is_zip:
        return {UNNAMED: read_npy(file, size)}
    with zipfile.ZipFile(file) as archive:
        members = [member for member in archive.infolist() if not _is_clutter(member)]
        unpacked = sum(member.file_size for member in members)
        if unpacked > max(MAX_BYTES, size):
            raise ValueError(
                f"it unpacks to {unpacked / 2**30:.1f} GiB, and the limit for a compressed sample is "
                f"{MAX_BYTES >> 30} GiB; save it uncompressed"
            )
        arrays = {}
        for member in members:
            if member.flag_bits & 1:
                raise ValueError("it is encrypted")
            # zipfile unpacks the other methods without a bound, whatever size the archive states.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("it is compressed by a method other than deflate; save it with numpy.savez")
            with archive.open(member) as content:
                arrays[member.filename.removesuffix(".npy")] = read_npy(content, member.file_size)
        return arrays


def _is_clutter(member: zipfile.ZipInfo) -> bool:
    """What a file manager adds when it makes an archive."""
    return member.is_dir() or member.filename.startswith("__MACOSX/")


def read_npy(file: IO[bytes], size: int) -> Array:
    if file.read(1) == b"\x80":
        raise ValueError(_PICKLED)
    file.seek(0)
    with warnings.catch_warnings(action="ignore"):  # numpy warns of headers that Python 2 wrote
        try:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, _, dtype = read_header(file)
        except (SyntaxError, tokenize.TokenError) as error:
            raise ValueError("its header is damaged") from error
        if dtype.hasobject:
            raise ValueError(_PICKLED)
        needed, held = math.prod(shape) * max(dtype.itemsize, 1), size - file.tell()
        if not 0 <= needed <= held:
            raise ValueError(f"an array of shape {list(shape)} needs {needed} bytes, and there are {held}")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)
