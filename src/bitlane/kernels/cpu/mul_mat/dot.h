// Dot products of bytes: unsigned weights times signed activations, four to a lane. Those four are a quad.
//
// With VNNI or NEON that is one instruction. Elsewhere, pairs of products are summed in 16 bits for as long as they
// are sure to fit, and only then widened.
#pragma once

#include <bit>

#include "cpu/interleave.h"
#include "cpu/mul_mat/codec.h"

namespace bitlane {

using Shorts = Vector<u16>;

constexpr int QUAD = 4, RUN_QUADS = RUN / QUAD;
constexpr int ACTIVATION_PEAK = 127;
constexpr u32 EACH_BYTE = 0x01010101, EACH_NIBBLE = 0x11111111, LOW_NIBBLES = 0x0F0F0F0F, EVEN_BYTES = 0x00FF00FF;

BL_INLINE Words broadcast(u32 word) { return word + Words{}; }
BL_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

// LANES bytes, a lane each.
BL_INLINE Words load_bytes(const u8* from) {
#if defined(BL_AVX512)
  return Words(_mm512_cvtepu8_epi32(load_as<__m128i>(from)));
#elif defined(BL_AVX2)
  return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_as<i64>(from))));
#else
  return Words{from[0], from[1], from[2], from[3]};
#endif
}

// With AVX2 the activations of a 16-bit sum may have to keep their mean magnitude down to this, and quantize.h sees to
// it. Normal ones have about 44 anyway, so it costs little precision, and it lets a sum go 2.7 times as far.
constexpr int ACTIVATION_MEAN = VECTOR_BYTES == 32 ? 47 : ACTIVATION_PEAK;

// A pair of products of levels up to +-peak fits 16 bits this many times. The sum may wrap around on the way.
constexpr int pairs_in_16_bits(int peak, int activation) {
  return std::bit_floor(u32(0x7FFF / (2 * activation * peak)));
}

// With WIDE, `add` takes a quad in two parts: its even bytes and then its odd ones, each widened to 16 bits.
template <bool WIDE>
struct Dot {
#if defined(BL_AVX512) || defined(BL_NEON)
  static constexpr bool IN_PAIRS = false;
#elif defined(BL_AVX2)
  static constexpr bool IN_PAIRS = !WIDE;
#else
  static constexpr bool IN_PAIRS = true;
#endif
  Words sum;  // IN_PAIRS, of 16 bits for each half of the quad

  // How many quads of levels up to +-peak it can take.
  static constexpr int depth(int peak) { return IN_PAIRS ? pairs_in_16_bits(peak, ACTIVATION_MEAN) : RUN_QUADS; }

  // The sum that is worth `first` and `second` in the two halves.
  static BL_INLINE u32 worth(int first, int second) {
    return IN_PAIRS ? u16(first) | u32(second) << 16 : first + second;
  }

#if defined(BL_NEON)
  // The instruction takes its quad from any lane, so one load serves four.
  BL_INLINE void add(Words weights, const u32* quads, int quad) {
    const int8x16_t w = int8x16_t(weights), x = load_as<int8x16_t>(quads + quad / LANES * LANES);
    if (quad % LANES == 0) sum = Words(vdotq_laneq_s32(int32x4_t(sum), w, x, 0));
    if (quad % LANES == 1) sum = Words(vdotq_laneq_s32(int32x4_t(sum), w, x, 1));
    if (quad % LANES == 2) sum = Words(vdotq_laneq_s32(int32x4_t(sum), w, x, 2));
    if (quad % LANES == 3) sum = Words(vdotq_laneq_s32(int32x4_t(sum), w, x, 3));
  }
#else
  BL_INLINE void add(Words weights, const u32* quads, int quad) {
    const Words x = broadcast(quads[quad]);
#if defined(BL_AVX512)
    sum = Words(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), __m512i(x)));
#elif defined(BL_AVX2)
    if constexpr (WIDE) sum += Words(_mm256_madd_epi16(__m256i(weights), __m256i(x)));
    if constexpr (!WIDE) sum = Words(Shorts(sum) + Shorts(_mm256_maddubs_epi16(__m256i(weights), __m256i(x))));
    asm("" : "+x"(sum));  // or the compiler regroups the sum, and runs out of registers
#else
    sum = Words(Shorts(sum) + Shorts(weights) * Shorts(x));
#endif
  }
#endif

  // AVX2 multiplies each half by its own 16 bits of `factors` for free.
  BL_INLINE Ints total([[maybe_unused]] Words factors = broadcast(0x00010001)) const {
    if constexpr (!IN_PAIRS) return Ints(sum);
#if defined(BL_AVX2)
    return Ints(_mm256_madd_epi16(__m256i(sum), __m256i(factors)));
#else
    return (Ints(sum << 16) >> 16) + (Ints(sum) >> 16);
#endif
  }
};

// Whether weights up to `greatest` are widened.
constexpr bool is_wide([[maybe_unused]] int greatest) {
#if defined(BL_AVX512) || defined(BL_NEON)
  return false;
#elif defined(BL_AVX2)
  return pairs_in_16_bits(greatest, ACTIVATION_PEAK) == 0;  // vpmaddubsw would saturate
#else
  return true;
#endif
}

// NEON's weights are signed, so those that go up to `greatest` may have to be lowered by this much.
constexpr int lowering([[maybe_unused]] int greatest) {
#if defined(BL_NEON)
  return greatest < 128 ? 0 : 128;
#else
  return 0;
#endif
}

}  // namespace bitlane
