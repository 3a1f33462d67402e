// The codec of each block format: its decoder, joined to the arithmetic of its scheme.
#include "cpu/mul_mat/bit_moves.h"
#include "cpu/mul_mat/decoder.h"
#include "cpu/mul_mat/int8_gemm.h"
#include "cpu/mul_mat/quantize.h"
#include "cpu/mul_mat/widened.h"

namespace bitlane {
namespace {

// A Dot is one long chain, so a batch has several under way: as many tiles and tokens as the registers hold.
constexpr int BATCH_TILES = VECTOR_REGISTERS / 16, BATCH_TOKENS = VECTOR_REGISTERS * VECTOR_BYTES > 256 ? 4 : 2;

// A run is decoded into registers, and stays there for all the tokens.
template <class F>
void multiply_tiles(Floats* __restrict sums, const Tiles& tiles, const u8* records, i64 tokens) {
  using S = SchemeOf<F>;
  constexpr int AHEAD = Layout<F>::BYTES * LANES + STREAM_AHEAD;  // a block's scales, at its end, are read first
  const auto* all = reinterpret_cast<const typename S::Record*>(records);
  for (i64 i = 0; i < STREAMS * tokens; ++i) sums[i] = Floats{};
  if (tokens == 1) {
    // Several tiles share the token's loads, unless a codebook needs the registers.
    constexpr int JOINT = Layout<F>::OCTETS ? BATCH_TILES : lesser(BLOCK_STREAMS, VECTOR_REGISTERS / 8);
    const auto multiply = [&](int tile, i64 index, const auto* runs) BL_INLINE_LAMBDA {
      S::template multiply<true, 1, JOINT>(sums + tile, STREAMS, runs, pinned(all + index));
    };
#if defined(BL_AVX512)
    if (tiles.has_deep_l1) return for_each_run<F, JOINT, AHEAD, L1>(tiles, 0, tiles.k, multiply);
#endif
    return for_each_run<F, JOINT, AHEAD>(tiles, 0, tiles.k, multiply);
  }
  for_each_run<F, BATCH_TILES, AHEAD>(tiles, 0, tiles.k, [&](int tile, i64 index, const auto* runs) BL_INLINE_LAMBDA {
    const auto *x = pinned(all + index * tokens), *end = x + tokens;
    Floats* sum = sums + tile;
    for (; end - x >= BATCH_TOKENS; x += BATCH_TOKENS, sum += BATCH_TOKENS * STREAMS)
      S::template multiply<true, BATCH_TOKENS, BATCH_TILES>(sum, STREAMS, runs, x);
    if (BATCH_TILES == 1 && BATCH_TOKENS > 2 && end - x >= 2) {
      S::template multiply<true, 2, BATCH_TILES>(sum, STREAMS, runs, x);
      x += 2, sum += 2 * STREAMS;
    }
    BL_ROLLED_FOR (; x < end; ++x, sum += STREAMS) S::template multiply<true, 1, BATCH_TILES>(sum, STREAMS, runs, x);
  });
}

template <class F>
void expand(void* __restrict panel, const Tiles& tiles, i64 first, i64 count) {
  for_each_run<F, 1, 0>(tiles, first, count, [&](int tile, i64 index, const auto* run) BL_INLINE_LAMBDA {
    static_cast<typename SchemeOf<F>::Run*>(panel)[index * PANEL_TILES + tile] = *run;
  });
}

template <class F>
void fetch(const Tiles& tiles, i64 first, i64 count, const Task& part) {
  constexpr int BLOCK_BYTES = Layout<F>::BYTES * LANES;
  const i64 start = first / F::WEIGHTS * BLOCK_BYTES, lines = count / F::WEIGHTS * BLOCK_BYTES / LINE_BYTES + 1;
  for (i64 line = part.begin(lines), end = part.end(lines); line < end; ++line)
    for (int tile = 0; tile < PANEL_TILES; ++tile) prefetch<L2>(pinned(tiles.bytes[tile] + start + line * LINE_BYTES));
}

template <class S, int ZERO, Order ORDER>
void run_columns(Floats* __restrict columns, const void* panel, i64 index) {
  const auto& run = static_cast<const typename S::Run*>(panel)[index];
  BL_UNROLLED_FOR (int slot = 0; slot < RUN; ++slot) {
    const int group = slot / QUAD / S::GROUP_QUADS;
    Floats scale = run.scale[group];
    if constexpr (S::FACTORED) scale *= to_floats(Ints(*run.factors << (slot % QUAD < 2 ? 16 : 0)) >> 16);
    Floats weight = scale * to_floats(Ints(run.get(slot / QUAD) >> slot % QUAD * 8 & 0xFF) - ZERO);
    if constexpr (S::MINS) weight += run.bias[group];
    columns[weight_in_slot<ORDER>(slot)] = weight;
  }
}

template <class F>
constexpr Order order_of() {
  using L = Layout<F>;
  if (L::SPLIT) return L::OCTETS ? Order::split_interleaved : Order::split;
  return L::PAIRED ? Order::paired : L::OCTETS ? Order::interleaved : Order::natural;
}

// Weights of the format STORED, laid out as F.
template <class STORED, class F = STORED>
constexpr Codec block_codec() {
  using S = SchemeOf<F>;
  constexpr int ZERO = Levels<F>::ZERO;
  constexpr Order ORDER = order_of<STORED>();
  constexpr bool SHARED = F::WEIGHTS == SUPER_BLOCK;
  return {
      .lanes = LANES,
      .block_bytes = Layout<F>::BYTES,
      .record_bytes = sizeof(typename S::Record),
      .gemm_width = GEMM_WIDTH<S>,
      .slab = GEMM_SLAB<S>,
      .streams = BLOCK_STREAMS,
      .encode = quantize<S, ZERO, ORDER, SHARED, magnitude_limit<S>(greater(ZERO, Levels<F>::TOP))>,
      .multiply_panel = multiply_panel<S, false>,
      .multiply_shared_panel = SHARED ? multiply_panel<S, SHARED> : nullptr,
      .multiply_tiles = multiply_tiles<F>,
      .expand = expand<F>,
      .fetch = fetch<F>,
      .run_columns = run_columns<S, ZERO, ORDER>,
      .bit_moves = bit_moves<STORED>,
  };
}

template <class F>
constexpr Codec widened_codec() {
  Codec codec = block_codec<F, Widened<F> >();
  codec.widen = widen<F>;
  return codec;
}

}  // namespace
}  // namespace bitlane

#define BL_BLOCK_CODEC(F) BL_CODEC(F, bitlane::block_codec<bitlane::F>())
BL_EACH_FORMAT(BL_BLOCK_CODEC)

// AVX-512 looks codes up by permuting, and the portable target has no shuffle to gain from.
#if defined(BL_AVX2) || defined(BL_NEON)
#define BL_WIDENED_CODEC(F) BL_CODEC(widened_##F, bitlane::widened_codec<bitlane::F>())
BL_EACH_CODEBOOK_FORMAT(BL_WIDENED_CODEC)
#endif
