// The codec of each block format: its decoder, joined to the arithmetic of its scheme.
#include "cpu/mul_mat/bit_moves.h"
#include "cpu/mul_mat/decoder.h"
#include "cpu/mul_mat/int8_gemm.h"
#include "cpu/mul_mat/quantize.h"

namespace bitlane {
namespace {

// A run is decoded into registers, and stays there for all the tokens.
template <class F>
void multiply_tile(Floats* sums, const Tile& tile, const u8* records, i64 tokens) {
  using S = SchemeOf<F>;
  using Sum = Floats[1][1];
  const auto* x = reinterpret_cast<const typename S::Record*>(records);
  if (tokens == 1) {
    Sum sum = {};
    for_each_run<F>(tile, 0, tile.k,
                    [&](i64, const auto& run) BL_INLINE_LAMBDA { S::template multiply<true>(sum, &run, x++); });
    *sums = **sum;
    return;
  }
  for (i64 token = 0; token < tokens; ++token) sums[token] = Floats{};
  for_each_run<F>(tile, 0, tile.k, [&](i64, const auto& run) BL_INLINE_LAMBDA {
    for (i64 token = 0; token < tokens; ++token)
      S::template multiply<true>(reinterpret_cast<Sum&>(sums[token]), &run, x++);
  });
}

template <class F>
void expand(void* panel, int position, const Tile& tile, i64 first, i64 count) {
  auto* runs = static_cast<typename SchemeOf<F>::Run*>(panel) + position;
  for_each_run<F>(tile, first, count,
                  [&](i64 index, const auto& run) BL_INLINE_LAMBDA { runs[index * PANEL_TILES] = run; });
}

template <class S, int ZERO, bool INTERLEAVED>
void panel_columns(Floats* columns, const void* panel, i64 count) {
  const auto* run = static_cast<const typename S::Run*>(panel);
  for (i64 first = 0; first < count; first += RUN, run += PANEL_TILES) {
    for (int slot = 0; slot < RUN; ++slot) {
      const int group = slot / QUAD / S::GROUP_QUADS;
      const Ints level = Ints(run->get(slot / QUAD) >> slot % QUAD * 8 & 0xFF) - ZERO;
      Floats weight = run->scale[group] * __builtin_convertvector(level, Floats);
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
      .multiply_tile = multiply_tile<F>,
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
