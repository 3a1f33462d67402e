// Dot products of bytes: unsigned weights times signed activations, four to a lane. Those four are a quad.
//
// With VNNI that is one instruction. Elsewhere, pairs of products are summed in 16 bits for as long as they are sure
// to fit, and only then widened.
#pragma once

#include <bit>

#include "cpu/mul_mat/codec.h"

namespace bitlane {

using Bytes = Vector<u8>;
using Shorts = Vector<u16>;
using SignedShorts = Vector<i16>;

constexpr int QUAD = 4, RUN_QUADS = RUN / QUAD;
constexpr int ACTIVATION_PEAK = 127;
constexpr u32 EACH_BYTE = 0x01010101, LOW_NIBBLES = 0x0F0F0F0F, EVEN_BYTES = 0x00FF00FF;

BL_INLINE Words broadcast(u32 word) { return word + Words{}; }

#if defined(BL_AVX512)

// Whether weights up to `greatest` must be taken as two nibbles, and how many quads of levels up to +-`peak` a Dot
// holds.
constexpr bool needs_nibbles(int /* greatest */) { return false; }
constexpr int dot_depth(int /* peak */) { return RUN_QUADS; }

class Dot {
 public:
  // The start that is worth `first` and `second` in the two halves of a quad.
  static BL_INLINE u32 start(int first, int second) { return first + second; }

  BL_INLINE void reset(u32 start) { sum_ = __m512i(broadcast(start)); }
  BL_INLINE void add(Words weights, Words x) { sum_ = _mm512_dpbusd_epi32(sum_, __m512i(weights), __m512i(x)); }
  BL_INLINE Ints total(i16 factor = 1) const { return Ints(sum_) * factor; }

 private:
  __m512i sum_;
};

#else

// A pair of products must fit 16 bits by itself, or vpmaddubsw saturates. Their sum may wrap around on the way.
constexpr int PAIR_LIMIT = 0x7FFF / (2 * ACTIVATION_PEAK);
constexpr bool needs_nibbles(int greatest) { return greatest > PAIR_LIMIT; }
constexpr int dot_depth(int peak) { return lesser<int>(RUN_QUADS, std::bit_floor<u32>(PAIR_LIMIT / peak)); }

class Dot {
 public:
  static BL_INLINE u32 start(int first, int second) { return u16(first) | u32(second) << 16; }

  BL_INLINE void reset(u32 start) { pairs_ = Shorts(broadcast(start)); }

#if defined(BL_AVX2)
  BL_INLINE void add(Words weights, Words x) {
    pairs_ += Shorts(_mm256_maddubs_epi16(__m256i(weights), __m256i(x)));
    asm("" : "+x"(pairs_));  // or the compiler regroups the sum, and runs out of registers
  }

  BL_INLINE Ints total(i16 factor = 1) const {
    return Ints(_mm256_madd_epi16(__m256i(pairs_), _mm256_set1_epi16(factor)));
  }
#else
  BL_INLINE void add(Words weights, Words x) {
    const Shorts even = Shorts(SignedShorts(Shorts(x) << 8) >> 8), odd = Shorts(SignedShorts(x) >> 8);
    pairs_ += (Shorts(weights) & 0xFF) * even + (Shorts(weights) >> 8) * odd;
  }

  BL_INLINE Ints total(i16 factor = 1) const {
    return ((Ints(Words(pairs_) << 16) >> 16) + (Ints(pairs_) >> 16)) * factor;
  }
#endif

 private:
  Shorts pairs_;
};

#endif

}  // namespace bitlane
