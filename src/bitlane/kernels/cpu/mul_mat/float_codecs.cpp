// The codecs of float weights, which stay as they are: rows of any length, at any stride. A record is 32 floats.
#include "cpu/mul_mat/transpose.h"

namespace bitlane {
namespace {

constexpr int GEMM_WIDTH = VECTOR_REGISTERS == 32 ? 12 : 6;
constexpr int TOKENS_AT_ONCE = VECTOR_REGISTERS == 32 ? 4 : 3;

void copy_runs(u8* records, const float* x, i64 runs, i64 width, bool) {
  for (i64 run = 0; run < runs; ++run)
    __builtin_memcpy(records + run * width * RUN * sizeof *x, x + run * RUN, RUN * sizeof *x);
}

// A tile's missing rows repeat its last.
template <class T>
BL_INLINE const T* row_of(const Tiles& tiles, int tile, int row) {
  return reinterpret_cast<const T*>(tiles.bytes[tile] + lesser(row, tiles.rows[tile] - 1) * tiles.row_bytes);
}

// A row of each tile at a time. Here the lanes run along k, and are summed at the end.
template <class T, int TOKENS>
void multiply_rows(Floats* sums, const Tiles& tiles, const float* x, i64 width) {
  Floats products[STREAMS][TOKENS][LANES] = {};
  for (int lane = 0; lane < *tiles.rows; ++lane) {
    Floats partial[STREAMS][TOKENS] = {};
    const T* rows[STREAMS];
    for (int tile = 0; tile < STREAMS; ++tile) rows[tile] = row_of<T>(tiles, tile, lane);
    for_each_vector(tiles.k, [&](u64 at, i64 count) BL_INLINE_LAMBDA {
      BL_UNROLLED_FOR (int tile = 0; tile < STREAMS; ++tile) {
        prefetch<L2>(rows[tile] + at + STREAM_AHEAD / sizeof(T));
        const Floats weights = load(rows[tile] + at, count);
        BL_UNROLLED_FOR (int token = 0; token < TOKENS; ++token)
          partial[tile][token] += weights * load(x + (at / RUN * width + token) * RUN + at % RUN);
      }
    });
    BL_UNROLLED_FOR (int i = 0; i < STREAMS * TOKENS; ++i)
      products[i / TOKENS][i % TOKENS][lane] = partial[i / TOKENS][i % TOKENS];
  }
  for (int tile = 0; tile < tiles.count; ++tile)
    for (int token = 0; token < TOKENS; ++token) sums[token * STREAMS + tile] = sums_of(products[tile][token]);
}

template <class T>
void multiply_tiles(Floats* sums, const Tiles& tiles, const u8* records, i64 tokens) {
  constexpr decltype(&multiply_rows<T, 1>) BY_COUNT[] = {multiply_rows<T, 1>, multiply_rows<T, 2>, multiply_rows<T, 3>,
                                                         multiply_rows<T, 4>};
  for (i64 token = 0; token < tokens; token += TOKENS_AT_ONCE)
    BY_COUNT[lesser<i64>(TOKENS_AT_ONCE, tokens - token) - 1](
        sums + token * STREAMS, tiles, reinterpret_cast<const float*>(records) + token * RUN, tokens);
}

// The panel is [column][tile].
template <class T>
void expand(void* panel, const Tiles& tiles, i64 first, i64 count) {
  for (int tile = 0; tile < tiles.count; ++tile) {
    Floats* columns = static_cast<Floats*>(panel) + tile;
    for_each_vector(count, [&](i64 at, i64 left) BL_INLINE_LAMBDA {
      Floats square[LANES];
      BL_UNROLLED_FOR (int row = 0; row < LANES; ++row) {
        const T* from = row_of<T>(tiles, tile, row) + first + at;
        prefetch<L2>(from + count);
        square[row] = load(from, left);
      }
      transpose(square);
      BL_UNROLLED_FOR (int column = 0; column < LANES; ++column) columns[(at + column) * PANEL_TILES] = square[column];
    });
  }
}

void multiply_panel(Floats* sums, const void* panel, const u8* records, const u8* upcoming, i64 count, bool fresh) {
  constexpr int SHARE = GEMM_WIDTH * RUN * sizeof(float) / BAND_PANELS;
  const Floats* column = static_cast<const Floats*>(panel);
  const float* run = reinterpret_cast<const float*>(records);
  Floats partial[GEMM_WIDTH * PANEL_TILES];
  BL_UNROLLED_FOR (int i = 0; i < GEMM_WIDTH * PANEL_TILES; ++i) partial[i] = fresh ? Floats{} : sums[i];
  for (; count > 0; count -= RUN, run += GEMM_WIDTH * RUN, upcoming += SHARE) {
    prefetch<L2, SHARE>(upcoming);
#pragma GCC unroll 2
    for (const float* x = run; x < run + lesser<i64>(count, RUN); ++x, column += PANEL_TILES) {
      BL_UNROLLED_FOR (int i = 0; i < GEMM_WIDTH * PANEL_TILES; ++i)
        partial[i] += column[i % PANEL_TILES] * x[i / PANEL_TILES * RUN];
    }
  }
  BL_UNROLLED_FOR (int i = 0; i < GEMM_WIDTH * PANEL_TILES; ++i) sums[i] = partial[i];
}

template <class T>
constexpr Codec float_codec() {
  return {
      .lanes = LANES,
      .block_bytes = sizeof(T),
      .record_bytes = RUN * sizeof(float),
      .gemm_width = GEMM_WIDTH,
      .slab = PANEL_BYTES / (PANEL_TILES * sizeof(Floats) * RUN) * RUN,
      .streams = STREAMS,
      .encode = copy_runs,
      .multiply_tiles = multiply_tiles<T>,
      .expand = expand<T>,
      .multiply_panel = multiply_panel,
  };
}

}  // namespace
}  // namespace bitlane

BL_CODEC(f32, bitlane::float_codec<bitlane::f32>())
BL_CODEC(f16, bitlane::float_codec<bitlane::f16>())
BL_CODEC(bf16, bitlane::float_codec<bitlane::bf16>())
BL_CODEC(F8_E4M3, bitlane::float_codec<bitlane::F8_E4M3>())
