"""Finds the length of the longest value in the dictionary page of a Parquet string column.

Arrow exposes a dictionary only by hashing all of its values and decoding a data page, which costs nearly as
much as reading the column. This module therefore parses the page directly. The length is used only to choose
batch sizes.
"""

from __future__ import annotations

import io
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from nes_worker.kernels.plain_encoding import find_max_length

_DICTIONARY_ENCODINGS = frozenset({"PLAIN_DICTIONARY", "RLE_DICTIONARY"})
_DICTIONARY_PAGE = 2
_MAX_HEADER_BYTES = 64
# Field types of Thrift's compact protocol.
_STOP, _I32, _STRUCT = 0, 5, 12


def find_max_dictionary_length(file: io.FileIO, column_chunk: pq.ColumnChunkMetaData) -> int:
    """Returns the length in bytes of the longest dictionary value of `column_chunk` in `file`.

    Returns 0 if there is no dictionary, and the uncompressed size of `column_chunk` if the dictionary page
    cannot be decoded.
    """
    if _DICTIONARY_ENCODINGS.isdisjoint(column_chunk.encodings):
        return 0
    try:
        page = _read_dictionary_page(file, column_chunk)
    except (ValueError, IndexError, OSError, pa.ArrowException):
        # The page has Hadoop's LZ4 framing or is corrupt. Arrow's reader decodes it or reports the error.
        return int(column_chunk.total_uncompressed_size)
    return min(find_max_length(np.frombuffer(page, np.uint8)), len(page))


def get_chunk_offset(column_chunk: pq.ColumnChunkMetaData) -> int:
    return int(column_chunk.dictionary_page_offset or column_chunk.data_page_offset)


def _read_dictionary_page(file: io.FileIO, column_chunk: pq.ColumnChunkMetaData) -> bytes | pa.Buffer:
    offset = get_chunk_offset(column_chunk)
    header = io.BytesIO(os.pread(file.fileno(), _MAX_HEADER_BYTES, offset))
    page_type, size, compressed_size, *_ = _read_struct_integers(header)
    is_within_chunk = (
        size <= column_chunk.total_uncompressed_size and compressed_size <= column_chunk.total_compressed_size
    )
    if page_type != _DICTIONARY_PAGE or not is_within_chunk:
        raise ValueError(f"expected a dictionary page at offset {offset}, found page type {page_type}")
    page = os.pread(file.fileno(), compressed_size, offset + header.tell())
    if column_chunk.compression == "UNCOMPRESSED":
        return page
    # Arrow's metadata reports the codec LZ4_RAW as "LZ4".
    return pa.decompress(
        page, size, "LZ4_RAW" if column_chunk.compression == "LZ4" else column_chunk.compression
    )


def _read_struct_integers(header: io.BytesIO) -> list[int]:
    """Reads a Thrift struct from `header`, and returns its i32 fields, including those of nested structs.

    The struct may contain only i32, boolean and struct fields.
    """
    integers = []
    while (field_type := header.read(1)[0] & 0x0F) != _STOP:
        if field_type == _I32:
            integers.append(_read_varint(header) >> 1)
        elif field_type == _STRUCT:
            integers += _read_struct_integers(header)
    return integers


def _read_varint(header: io.BytesIO) -> int:
    byte = header.read(1)[0]
    return byte & 0x7F | _read_varint(header) << 7 if byte & 0x80 else byte
