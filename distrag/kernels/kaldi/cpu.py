"""Kaldi's compression on the CPU, by the formulas of matrix.cuh. Every type is spelled out."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import float32, float64
from numpy.typing import NDArray

from distrag.kernels import jit
from distrag.kernels.host import read_only, share_rows
from distrag.kernels.kaldi.layout import Form, Layout

_Floats = NDArray[np.float32]
_Bytes = NDArray[np.uint8]
_compiled = jit.kernel(error_model="numpy")

# By form.
_TOKENS = np.frombuffer(b"CM \0CM \0CM2 CM3 ", np.uint8).reshape(4, 4)
# By line between two anchors.
_BASES, _STEPS = np.array([0, 64, 192]), np.array([64, 128, 63])
_STEP_SIZES = 1 / _STEPS


def encode(frames: _Floats, layout: Layout, codes: _Bytes) -> None:
    """Write the bytes of every matrix."""
    _on_each(_encode, read_only(frames), layout, codes)


def read_headers(
    codes: _Bytes, code_splits: NDArray[np.int64], forms: _Bytes, headers: NDArray[np.int32]
) -> None:
    """Write the form and the header of every matrix."""
    _read_headers(read_only(codes), read_only(code_splits), forms, headers)


def decode(codes: _Bytes, layout: Layout, frames: _Floats) -> None:
    """Write the values of every matrix."""
    _on_each(_decode, frames, layout, read_only(codes))


def _on_each(kernel: Any, frames: _Floats, layout: Layout, codes: _Bytes) -> None:
    arrays = layout.splits, layout.forms, layout.headers.view(float32), layout.code_splits
    tables = list(map(read_only, arrays))
    share_rows(lambda *rows: kernel(frames, *tables, codes, *rows), layout.splits, frames.shape[1])


@_compiled
def _quantize(value: float32, header: _Floats, most: int) -> int:
    fraction = min(max((value - header[0]) / header[1], float32(0)), float32(1))
    return int(float64(fraction * float32(most)) + 0.499)


@_compiled
def _anchor_values(header: _Floats, anchors: _Bytes, out: _Floats) -> None:
    for k in range(4):
        code = int(anchors[2 * k]) | int(anchors[2 * k + 1]) << 8
        out[k] = header[0] + header[1] * float32(1.52590218966964e-05) * float32(code)


@_compiled
def _find_bin(counts: NDArray[Any], rank: int) -> tuple[int, int]:
    found = 0
    while counts[found] <= rank:
        rank -= counts[found]
        found += 1
    return found, rank


@_compiled
def _write_anchors(keys: NDArray[np.uint16], counts: NDArray[Any], out: _Bytes) -> None:
    """Select the codes of four ranks, a byte at a time."""
    rows, anchor = len(keys), -1
    counts[:] = 0
    for key in keys:
        counts[0, key >> 8] += 1
    ranks = (0, rows // 4, 3 * (rows // 4), rows - 1) if rows >= 5 else (0, 1, 2, 3)
    for k in range(4):
        code = 0
        if k < rows:
            high, rank = _find_bin(counts[0], ranks[k])
            for key in keys:
                counts[1 + k, key & 255] += key >> 8 == high
            code = high << 8 | _find_bin(counts[1 + k], rank)[0]
        anchor = min(max(code, anchor + 1), 65532 + k)
        out[2 * k], out[2 * k + 1] = anchor & 255, anchor >> 8


@_compiled
def _encode_by_column(matrix: _Floats, header: _Floats, body: _Bytes) -> None:
    rows, columns = matrix.shape
    values, keys = np.empty(rows, float32), np.empty(rows, np.uint16)
    counts, points = np.empty((5, 256), np.int32), np.empty(4, float32)
    for column in range(columns):
        for row in range(rows):
            values[row] = matrix[row, column]
        for row in range(rows):
            keys[row] = _quantize(values[row], header, 65535)
        _write_anchors(keys, counts, body[8 * column :])
        _anchor_values(header, body[8 * column :], points)
        out = body[8 * columns + column * rows :]
        for row, value in enumerate(values):
            line = int(value >= points[1]) + int(value >= points[2])
            fraction = (value - points[line]) / (points[line + 1] - points[line])
            step = float64(fraction * float32(_STEPS[line])) + 0.5
            out[row] = _BASES[line] + (min(int(step), _STEPS[line]) if 0 <= step < 2**31 else 0)


@_compiled
def _decode_by_column(body: _Bytes, header: _Floats, matrix: _Floats) -> None:
    (rows, columns), points = matrix.shape, np.empty(4, float32)
    for column in range(columns):
        _anchor_values(header, body[8 * column :], points)
        codes = body[8 * columns + column * rows :]
        for row in range(rows):
            line = int(codes[row] > 64) + int(codes[row] > 192)
            rise = (points[line + 1] - points[line]) * float32(codes[row] - _BASES[line])
            matrix[row, column] = float64(points[line]) + float64(rise) * _STEP_SIZES[line]


@_compiled
def _encode(
    frames: _Floats,
    splits: NDArray[np.int64],
    forms: _Bytes,
    headers: _Floats,
    code_splits: NDArray[np.int64],
    codes: _Bytes,
    first: int,
    end: int,
) -> None:
    for at in range(first, end):
        matrix, header, form = frames[splits[at] : splits[at + 1]], headers[at], forms[at]
        out, token = codes[code_splits[at] : code_splits[at + 1]], 3 if form < Form.CM2 else 4
        out[:token], out[token : token + 16] = _TOKENS[form, :token], header.view(np.uint8)
        body, values = out[token + 16 :], matrix.reshape(-1)
        if form == Form.EMPTY:
            body[:] = 0
        elif form == Form.CM:
            _encode_by_column(matrix, header, body)
        elif form == Form.CM2:
            for i in range(len(values)):
                code = _quantize(values[i], header, 65535)
                body[2 * i], body[2 * i + 1] = code & 255, code >> 8
        else:
            for i in range(len(values)):
                body[i] = _quantize(values[i], header, 255)


@_compiled
def _form_of(matrix: _Bytes, header: NDArray[np.int32]) -> Form:
    header[:] = 0
    for form in (Form.CM, Form.CM2, Form.CM3):
        start = 3 if form == Form.CM else 4
        body = len(matrix) - start - 16
        if body < 0 or not np.array_equal(matrix[:start], _TOKENS[form.value, :start]):
            continue
        header.view(np.uint8)[:] = matrix[start : start + 16]
        rows, columns = np.int64(header[2]), np.int64(header[3])
        # Kaldi writes four bytes more for an empty matrix than it reads.
        if form == Form.CM and rows == columns == 0 and body in (0, 4):
            return Form.EMPTY
        column_bytes = rows + 8 if form == Form.CM else 2 * rows if form == Form.CM2 else rows
        if rows > 0 and columns > 0 and body == column_bytes * columns:
            return form
    return Form.INVALID


@_compiled
def _read_headers(
    codes: _Bytes, code_splits: NDArray[np.int64], forms: _Bytes, headers: NDArray[np.int32]
) -> None:
    for at in range(len(forms)):
        forms[at] = _form_of(codes[code_splits[at] : code_splits[at + 1]], headers[at]).value


@_compiled
def _decode(
    frames: _Floats,
    splits: NDArray[np.int64],
    forms: _Bytes,
    headers: _Floats,
    code_splits: NDArray[np.int64],
    codes: _Bytes,
    first: int,
    end: int,
) -> None:
    for at in range(first, end):
        matrix, header, form = frames[splits[at] : splits[at + 1]], headers[at], forms[at]
        body = codes[code_splits[at] + (19 if form < Form.CM2 else 20) :]
        if form == Form.CM:
            _decode_by_column(body, header, matrix)
            continue
        values, low = matrix.reshape(-1), header[0]
        increment = float32(float64(header[1]) * (1 / (65535 if form == Form.CM2 else 255)))
        for i in range(len(values)):
            code = int(body[2 * i]) | int(body[2 * i + 1]) << 8 if form == Form.CM2 else body[i]
            values[i] = low + float32(code) * increment
