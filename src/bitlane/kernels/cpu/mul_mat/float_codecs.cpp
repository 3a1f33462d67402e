// The codecs of float weights, which stay as they are: rows of any length, at any stride. A record is 32 floats.
#include "cpu/mul_mat/transpose.h"

namespace bitlane {
namespace {

constexpr int GEMM_WIDTH = VECTOR_REGISTERS == 32 ? 12 : 6;
constexpr int ROWS_AT_ONCE = 4, TOKENS_AT_ONCE = VECTOR_REGISTERS == 32 ? 4 : 2;

void copy_runs(u8* records, const float* x, i64 runs, i64 width, bool) {
  for (i64 run = 0; run < runs; ++run)
    __builtin_memcpy(records + run * width * RUN * sizeof *x, x + run * RUN, RUN * sizeof *x);
}

// A tile's missing rows repeat its last.
template <class T>
BL_INLINE const T* row_of(const Tile& tile, i64 row) {
  return reinterpret_cast<const T*>(tile.bytes + lesser(row, tile.rows - 1) * tile.row_bytes);
}

// Here the lanes run along k, and are summed at the end.
template <class T, int TOKENS>
void multiply_rows(Floats* sums, const Tile& tile, const float* x, i64 width) {
  Floats products[TOKENS][LANES] = {};
  for (int first = 0; first < tile.rows; first += ROWS_AT_ONCE) {
    Floats partial[TOKENS][ROWS_AT_ONCE] = {};
    const T* rows[ROWS_AT_ONCE];
    for (int row = 0; row < ROWS_AT_ONCE; ++row) rows[row] = row_of<T>(tile, first + row);
    const i64 ahead = ROWS_AT_ONCE * tile.row_bytes;
    for_each_vector(tile.k, [&](u64 at, i64 count) BL_INLINE_LAMBDA {
      BL_UNROLL for (int row = 0; row < ROWS_AT_ONCE; ++row) {
        __builtin_prefetch(reinterpret_cast<const u8*>(rows[row] + at) + ahead, 0, 2);
        const Floats weights = load(rows[row] + at, count);
        BL_UNROLL for (int token = 0; token < TOKENS; ++token) partial[token][row] +=
            weights * load(x + (at / RUN * width + token) * RUN + at % RUN);
      }
    });
    for (int token = 0; token < TOKENS; ++token)
      for (int row = 0; row < ROWS_AT_ONCE; ++row) products[token][first + row] = partial[token][row];
  }
  for (int token = 0; token < TOKENS; ++token) sums[token] = sums_of(products[token]);
}

template <class T>
void multiply_tile(Floats* sums, const Tile& tile, const u8* records, i64 tokens) {
  const float* x = reinterpret_cast<const float*>(records);
  i64 token = 0;
  for (; token + TOKENS_AT_ONCE <= tokens; token += TOKENS_AT_ONCE)
    multiply_rows<T, TOKENS_AT_ONCE>(sums + token, tile, x + token * RUN, tokens);
  for (; token + 2 <= tokens; token += 2) multiply_rows<T, 2>(sums + token, tile, x + token * RUN, tokens);
  if (token < tokens) multiply_rows<T, 1>(sums + token, tile, x + token * RUN, tokens);
}

// The panel is [column][position].
template <class T>
void expand(void* panel, int position, const Tile& tile, i64 first, i64 count) {
  Floats* columns = static_cast<Floats*>(panel) + position;
  for_each_vector(count, [&](i64 at, i64 left) BL_INLINE_LAMBDA {
    Floats square[LANES];
    BL_UNROLL for (int row = 0; row < LANES; ++row) {
      __builtin_prefetch(row_of<T>(tile, row) + first + at + count, 0, 2);
      square[row] = load(row_of<T>(tile, row) + first + at, left);
    }
    transpose(square);
    BL_UNROLL for (int column = 0; column < LANES; ++column) columns[(at + column) * PANEL_TILES] = square[column];
  });
}

void multiply_panel(Floats* sums, const void* panel, const u8* records, i64 count, bool fresh) {
  const Floats* column = static_cast<const Floats*>(panel);
  const float* run = reinterpret_cast<const float*>(records);
  Floats partial[GEMM_WIDTH * PANEL_TILES];
  BL_UNROLL for (int i = 0; i < GEMM_WIDTH * PANEL_TILES; ++i) partial[i] = fresh ? Floats{} : sums[i];
  for (; count > 0; count -= RUN, run += GEMM_WIDTH * RUN) {
#pragma GCC unroll 2
    for (const float* x = run; x < run + lesser<i64>(count, RUN); ++x, column += PANEL_TILES) {
      BL_UNROLL for (int i = 0; i < GEMM_WIDTH * PANEL_TILES; ++i) partial[i] +=
          column[i % PANEL_TILES] * x[i / PANEL_TILES * RUN];
    }
  }
  BL_UNROLL for (int i = 0; i < GEMM_WIDTH * PANEL_TILES; ++i) sums[i] = partial[i];
}

template <class T>
constexpr Codec float_codec() {
  return {
      .lanes = LANES,
      .block_bytes = sizeof(T),
      .record_bytes = RUN * sizeof(float),
      .gemm_width = GEMM_WIDTH,
      .slab = PANEL_BYTES / (PANEL_TILES * sizeof(Floats) * RUN) * RUN,
      .encode = copy_runs,
      .multiply_tile = multiply_tile<T>,
      .expand = expand<T>,
      .multiply_panel = multiply_panel,
  };
}

}  // namespace
}  // namespace bitlane

BL_CODEC(f32, bitlane::float_codec<bitlane::f32>())
BL_CODEC(f16, bitlane::float_codec<bitlane::f16>())
BL_CODEC(bf16, bitlane::float_codec<bitlane::bf16>())
