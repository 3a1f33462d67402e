// The codecs of float weights, which stay as they are: rows of any length, at any stride. A record is 32 floats.
#include <array>

#include "cpu/mul_mat/transpose.h"

namespace bitlane {
namespace {

constexpr int GEMM_WIDTH = VECTOR_REGISTERS == 32 ? 12 : 6;
constexpr int TOKENS_AT_ONCE = VECTOR_REGISTERS == 32 ? 6 : 3;
constexpr int STRETCH = 768;  // of k

void copy_runs(u8* records, const float* x, i64 runs, i64 width, bool) {
  for (i64 run = 0; run < runs; ++run)
    __builtin_memcpy(records + run * width * RUN * sizeof *x, x + run * RUN, RUN * sizeof *x);
}

// A tile's missing rows repeat its last.
template <class T>
BL_INLINE const T* row_of(const Tiles& tiles, int tile, int row) {
  return reinterpret_cast<const T*>(tiles.bytes[tile] + lesser(row, tiles.rows[tile] - 1) * tiles.row_bytes);
}

// A few tokens take one pass over the tiles, and more take several, between which the tiles stay in L2.
struct Pass {
  i64 index, count;
};

// A row of each tile at a time. Here the lanes run along k, and are summed at the end.
template <class T, int TOKENS>
void multiply_rows(Floats* sums, const Tiles& tiles, const float* records, i64 width, Pass pass) {
  // A lone pass waits for memory, and reads straight on. One of several waits for its tokens, so it keeps a stretch
  // of them in L1; and it fetches its share of the next tiles, so that memory is never idle.
  const bool alone = pass.count == 1;
  const i64 stretch = alone ? tiles.k : STRETCH, fetch_step = ceil_div<i64>(LANES * sizeof(T), pass.count);
  const i64 ahead = alone ? STREAM_AHEAD : LANES * tiles.row_bytes + tiles.k * sizeof(T) * pass.index / pass.count;
  alignas(VECTOR_BYTES) float gathered[STRETCH * TOKENS];
  Floats products[STREAMS][TOKENS][LANES] = {};
  for (i64 first = 0; first < tiles.k; first += stretch) {
    const i64 columns = lesser(stretch, tiles.k - first);
    for (i64 at = 0; !alone && at < columns; at += RUN)
      __builtin_memcpy(gathered + at * TOKENS, records + (first + at) * width, TOKENS * RUN * sizeof(float));
    const float* x = alone ? records : gathered;

    for (int lane = 0; lane < *tiles.rows; ++lane) {
      Floats partial[STREAMS][TOKENS];
      const T* rows[STREAMS];
      BL_UNROLLED_FOR (int tile = 0; tile < STREAMS; ++tile) {
        rows[tile] = pinned(row_of<T>(tiles, tile, lane));
        BL_UNROLLED_FOR (int token = 0; token < TOKENS; ++token) partial[tile][token] = products[tile][token][lane];
      }
      i64 fetched = ahead + first / LANES * fetch_step;
      for_each_vector(columns, [&](u64 at, i64 count) BL_INLINE_LAMBDA {
        const float* run = x + at / RUN * TOKENS * RUN + at % RUN;
        BL_UNROLLED_FOR (int tile = 0; tile < STREAMS; ++tile) {
          prefetch<L2>(reinterpret_cast<const u8*>(rows[tile]) + fetched);
          const Floats weights = load(rows[tile] + first + at, count);
          BL_UNROLLED_FOR (int token = 0; token < TOKENS; ++token)
            partial[tile][token] = multiply_add(weights, load(run + token * RUN), partial[tile][token]);
        }
        fetched += fetch_step;
      });
      BL_UNROLLED_FOR (int i = 0; i < STREAMS * TOKENS; ++i)
        products[i / TOKENS][i % TOKENS][lane] = partial[i / TOKENS][i % TOKENS];
    }
  }
  for (int tile = 0; tile < tiles.count; ++tile)
    for (int token = 0; token < TOKENS; ++token) sums[token * STREAMS + tile] = sums_of(products[tile][token]);
}

template <class T>
void multiply_tiles(Floats* sums, const Tiles& tiles, const u8* records, i64 tokens) {
  static constexpr auto BY_COUNT = []<int... N>(std::integer_sequence<int, N...>) {
    return std::array{multiply_rows<T, N + 1>...};
  }(std::make_integer_sequence<int, TOKENS_AT_ONCE>{});
  const i64 passes = ceil_div<i64>(tokens, TOKENS_AT_ONCE);
  for (i64 pass = 0; pass < passes; ++pass) {
    const i64 first = tokens * pass / passes, count = tokens * (pass + 1) / passes - first;
    BY_COUNT[count - 1](sums + first * STREAMS, tiles, reinterpret_cast<const float*>(records) + first * RUN, tokens,
                        {pass, passes});
  }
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
        square[row] = load(from, left);
      }
      transpose(square);
      BL_UNROLLED_FOR (int column = 0; column < LANES; ++column) columns[(at + column) * PANEL_TILES] = square[column];
    });
  }
}

template <class T>
void fetch(const Tiles& tiles, i64 first, i64 count, const Task& part) {
  for (int row = part.begin(PANEL_TILES * LANES), end = part.end(PANEL_TILES * LANES); row < end; ++row) {
    const T* from = row_of<T>(tiles, row / LANES, row % LANES) + first;
    for (i64 at = 0; at < count; at += LINE_BYTES / sizeof(T)) prefetch<L2>(pinned(from + at));
  }
}

template <int TOKENS>
void multiply_panel_by(const PanelPass& pass) {
  constexpr int SHARE = GEMM_WIDTH * RUN * sizeof(float) / BAND_PANELS, SUMS = TOKENS * PANEL_TILES;
  const Floats* column = static_cast<const Floats*>(pass.panel);
  const float* run = reinterpret_cast<const float*>(pass.records);
  const u8* upcoming = pass.upcoming;
  Floats partial[SUMS];
  BL_UNROLLED_FOR (int i = 0; i < SUMS; ++i) partial[i] = pass.fresh ? Floats{} : pass.sums[i];
  for (i64 count = pass.columns; count > 0; count -= RUN, run += GEMM_WIDTH * RUN, upcoming += SHARE) {
    prefetch<L2, SHARE>(upcoming);
    const float* end = run + lesser<i64>(count, RUN);
#pragma GCC unroll 2
    for (const float* x = run; x < end; ++x, column += PANEL_TILES) {
      BL_UNROLLED_FOR (int i = 0; i < SUMS; ++i)
        partial[i] = multiply_add(column[i % PANEL_TILES], splat(x[i / PANEL_TILES * RUN]), partial[i]);
    }
  }
  Floats* sums = pass.sums;
  BL_UNROLLED_FOR (int i = 0; i < SUMS; ++i) sums[i] = partial[i];
}

// The last few tokens do not pay for a whole width.
void multiply_panel(const PanelPass& pass) {
  constexpr int THIRD = GEMM_WIDTH / 3;
  if (pass.tokens <= THIRD) return multiply_panel_by<THIRD>(pass);
  if (pass.tokens <= 2 * THIRD) return multiply_panel_by<2 * THIRD>(pass);
  multiply_panel_by<GEMM_WIDTH>(pass);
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
      .multiply_panel = multiply_panel,
      .multiply_tiles = multiply_tiles<T>,
      .expand = expand<T>,
      .fetch = fetch<T>,
  };
}

}  // namespace
}  // namespace bitlane

BL_CODEC(f32, bitlane::float_codec<bitlane::f32>())
BL_CODEC(f16, bitlane::float_codec<bitlane::f16>())
BL_CODEC(bf16, bitlane::float_codec<bitlane::bf16>())
BL_CODEC(F8_E4M3, bitlane::float_codec<bitlane::F8_E4M3>())
