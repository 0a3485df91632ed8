// Parses each matrix's token and header, and checks them against the matrix's size in bytes.

#include "matrix.cuh"

__device__ int form_of(const uint8* bytes, int64 size, Header& header) {
  if (size < header_end(CM) || bytes[0] != 'C' || bytes[1] != 'M') return INVALID;
  const int form = bytes[2] == ' ' ? CM : bytes[2] == '2' ? CM2 : bytes[2] == '3' ? CM3 : INVALID;
  if (form == INVALID || size < header_end(form) || (form != CM && bytes[3] != ' ')) return INVALID;
  memcpy(&header, bytes + header_end(form) - sizeof header, sizeof header);

  const int64 body = size - header_end(form), rows = header.rows, columns = header.columns;
  // Kaldi writes four bytes more for an empty matrix than it reads.
  if (form == CM && !rows && !columns && (body == 0 || body == 4)) return EMPTY;
  const int64 column_bytes = form == CM ? rows + 8 : form == CM2 ? 2 * rows : rows;
  return rows > 0 && columns > 0 && body == column_bytes * columns ? form : INVALID;
}

template <int THREADS>
__global__ void read_headers(const uint8* __restrict__ codes, const int64* __restrict__ code_splits,
                             int64 matrices, uint8* forms, void* headers) {
  for (int64 at = int64(blockIdx.x) * THREADS + threadIdx.x; at < matrices;
       at += int64(gridDim.x) * THREADS) {
    Header header = {};
    forms[at] = form_of(codes + code_splits[at], code_splits[at + 1] - code_splits[at], header);
    static_cast<Header*>(headers)[at] = header;
  }
}
