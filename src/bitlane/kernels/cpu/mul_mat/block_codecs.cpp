// The codec of each block format: its decoder, joined to the arithmetic of its scheme.
#include "cpu/mul_mat/bit_moves.h"
#include "cpu/mul_mat/decoder.h"
#include "cpu/mul_mat/int8_gemm.h"
#include "cpu/mul_mat/quantize.h"

namespace bitlane {
namespace {

// One token's Dot is a single chain, too long for the processor to see past.
constexpr int AT_ONCE = VECTOR_REGISTERS == 32 ? 4 : 2;

// A run is decoded into registers, and stays there for all the tokens.
template <class F>
void multiply_tiles(Floats* __restrict sums, const Tiles& tiles, const u8* records, i64 tokens) {
  using S = SchemeOf<F>;
  constexpr int AHEAD = Layout<F>::BYTES * LANES + STREAM_AHEAD;  // a block's scales, at its end, are read first
  const auto multiply = [&](i64 tokens) BL_INLINE_LAMBDA {
    for_each_run<F>(tiles, 0, tiles.k, AHEAD, [&](int tile, i64 index, const auto& run) BL_INLINE_LAMBDA {
      const auto* x = pinned(reinterpret_cast<const typename S::Record*>(records) + index * tokens);
      Floats* sum = sums + tile * tokens;
      const auto* end = x + tokens;
      for (; end - x >= AT_ONCE; x += AT_ONCE, sum += AT_ONCE)
        S::template multiply<true>(reinterpret_cast<Floats(&)[AT_ONCE][1]>(*sum), &run, x);
      BL_NO_UNROLL for (; x < end; ++x, ++sum)
          S::template multiply<true>(reinterpret_cast<Floats(&)[1][1]>(*sum), &run, x);
    });
  };
  for (i64 i = 0; i < tiles.count * tokens; ++i) sums[i] = Floats{};
  tokens == 1 ? multiply(1) : multiply(tokens);
}

template <class F>
void expand(void* __restrict panel, const Tiles& tiles, i64 first, i64 count) {
  const i64 to_next_slab = count / F::WEIGHTS * Layout<F>::BYTES * LANES;
  for_each_run<F>(tiles, first, count, to_next_slab, [&](int tile, i64 index, const auto& run) BL_INLINE_LAMBDA {
    static_cast<typename SchemeOf<F>::Run*>(panel)[index * PANEL_TILES + tile] = run;
  });
}

template <class S, int ZERO, bool INTERLEAVED>
void panel_columns(Floats* columns, const void* panel, i64 count) {
  const auto* run = static_cast<const typename S::Run*>(panel);
  for (i64 first = 0; first < count; first += RUN, run += PANEL_TILES) {
    for (int slot = 0; slot < RUN; ++slot) {
      const int group = slot / QUAD / S::GROUP_QUADS;
      const Ints level = Ints(run->get(slot / QUAD) >> slot % QUAD * 8 & 0xFF) - ZERO;
      Floats weight = run->scale[group] * to_floats(level);
      if constexpr (S::MINS) weight += run->bias[group];
      columns[first + weight_in_slot<INTERLEAVED>(slot)] = weight;
    }
  }
}

template <class F>
constexpr Codec block_codec() {
  using S = SchemeOf<F>;
  constexpr int ZERO = Levels<F>::ZERO;
  constexpr bool INTERLEAVED = Layout<F>::OCTETS, SUPER = F::WEIGHTS == SUPER_BLOCK;
  return {
      .lanes = LANES,
      .block_bytes = Layout<F>::BYTES,
      .record_bytes = sizeof(typename S::Record),
      .gemm_width = GEMM_WIDTH<S>,
      .slab = GEMM_SLAB<S>,
      .encode = quantize<S, ZERO, INTERLEAVED, SUPER>,
      .multiply_tiles = multiply_tiles<F>,
      .expand = expand<F>,
      .multiply_panel = multiply_panel<S, SUPER>,
      .panel_columns = panel_columns<S, ZERO, INTERLEAVED>,
      .bit_moves = bit_moves<F>,
  };
}

}  // namespace
}  // namespace bitlane

#define BL_BLOCK_CODEC(F) BL_CODEC(F, bitlane::block_codec<bitlane::F>())
BL_EACH_FORMAT(BL_BLOCK_CODEC)
