// Encodes or decodes all but the anchors. A warp takes a *tile* of one matrix: up to FRAMES rows by
// 32 columns. Tiles are numbered as if every matrix were FRAMES longer, which needs no table.

#include "../rows.cuh"
#include "matrix.cuh"

__device__ void write_header(uint8* bytes, int form, const Header* header) {
  const uint32 token = 'C' | 'M' << 8 | (form < CM2 ? ' ' : '0' + form) << 16 | ' ' << 24;
  const int at = this_lane() - (form < CM2 ? 3 : 4);
  if (at < 0)
    bytes[this_lane()] = token >> 8 * this_lane();
  else if (at < 16)
    bytes[this_lane()] = reinterpret_cast<const uint8*>(header)[at];
  else if (at < 20 && form == EMPTY)
    bytes[this_lane()] = 0;
}

// CM2 and CM3: every `stride`-th value from `first` on.
template <bool ENCODE, int BYTES>
__device__ void convert_in_order(const Header& header, float* __restrict__ values,
                                 uint8* __restrict__ codes, int64 first, int64 end, int64 stride) {
  constexpr int MOST = BYTES == 2 ? 65535 : 255;
  const float increment = header.increment(MOST);
#pragma unroll 8
  for (int64 i = first; i < end; i += stride) {
    if (!ENCODE)
      values[i] = add(header.min, mul(BYTES == 2 ? load_two(codes + 2 * i) : codes[i], increment));
    else if (BYTES == 2)
      store_two(codes + 2 * i, header.quantize(values[i], MOST));
    else
      codes[i] = header.quantize(values[i], MOST);
  }
}

// CM, which turns the tile in shared memory: lanes lie along time for the codes, and across the
// columns for the values. All pointers are to the tile's first entry.
template <bool ENCODE, int FRAMES>
__device__ void convert_by_column(const Header& header, const uint8* anchors,
                                  float* __restrict__ values, uint8* __restrict__ codes, int rows,
                                  int columns, uint8 (*tile)[FRAMES + 4]) {
  const auto move_codes = [&] {
#pragma unroll 4
    for (int column = 0; column < columns; ++column) {
      uint8* const line = codes + int64(column) * header.rows;
#pragma unroll
      for (int row = this_lane(); row < FRAMES + this_lane(); row += WARP) {
        if (row >= rows) continue;
        if (ENCODE)
          line[row] = tile[column][row];
        else
          tile[column][row] = __ldg(line + row);
      }
    }
  };
  const int width = power_of_two_from(columns), column = this_lane() % width;
  const Column own(header, anchors + 8 * min(column, columns - 1));
  __syncwarp();
  if (!ENCODE) move_codes(), __syncwarp();
#pragma unroll 8
  for (int row = this_lane() / width; row < (column < columns ? rows : 0); row += WARP / width) {
    float* const value = values + int64(row) * header.columns + column;
    if (ENCODE)
      tile[column][row] = own.encode(__ldg(value));
    else
      *value = own.decode(tile[column][row]);
  }
  if (ENCODE) __syncwarp(), move_codes();
}

template <bool ENCODE, int FRAMES, int WARPS>
__global__ void convert(float* frames, const int64* __restrict__ splits, int64 matrices,
                        int columns, const uint8* __restrict__ forms, const void* headers,
                        const int64* __restrict__ code_splits, uint8* codes, int64 jobs) {
  __shared__ uint8 tiles[WARPS][WARP][FRAMES + 4];
  const int groups = (columns - 1) / WARP + 1;
  for (int64 job = first_warp(); job < jobs; job += all_warps()) {
    const int64 tile = job / groups,
                matrix = find_row(splits, matrices, (tile + 1) * FRAMES - 1, FRAMES);
    const int64 start = splits[matrix], row = (tile - start / FRAMES - matrix) * FRAMES;
    const int column = job % groups * WARP, form = forms[matrix];
    const Header* const stored = static_cast<const Header*>(headers) + matrix;
    const Header header = *stored;
    if (ENCODE && row == 0 && column == 0) write_header(codes + code_splits[matrix], form, stored);
    if (row >= header.rows) continue;

    const int rows = min(int64(FRAMES), header.rows - row);
    float* const values = frames + start * columns;
    uint8* const body = codes + code_splits[matrix] + header_end(form);
    const int64 first = row * columns + column + this_lane(), end = (row + rows) * columns;
    if (form == CM2) convert_in_order<ENCODE, 2>(header, values, body, first, end, groups * WARP);
    if (form == CM3) convert_in_order<ENCODE, 1>(header, values, body, first, end, groups * WARP);
    if (form == CM)
      convert_by_column<ENCODE, FRAMES>(
          header, body + 8 * int64(column), values + row * columns + column,
          body + 8 * int64(columns) + int64(column) * header.rows + row, rows,
          min(WARP, columns - column), tiles[threadIdx.x / WARP]);
  }
}
