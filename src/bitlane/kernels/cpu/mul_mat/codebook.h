// Looking up the levels of table, grid and shifted formats. backends/cpu/mul_mat/tables.py writes the tables.
//
// An octet, eight weights, is looked up as a word of eight nibbles. A nibble's low bits number its magnitude, and
// with the sign as its top bit it picks one of 16 levels, just as the code of a table format does. The low nibbles
// are the even weights and the high ones the odd, which is why these formats take their activations interleaved.
#pragma once

#include "common/swar.h"
#include "cpu/mul_mat/layout.h"

#ifdef __aarch64__
#include <arm_neon.h>
#endif

namespace bitlane {

constexpr int LEVELS_BYTES = 64;  // the 16 levels, four times over; the codebook follows
constexpr int RUN_OCTETS = 4;
constexpr u32 NIBBLE_SIGNS = 0x88888888;

// The level + zero that the low nibble of each byte picks.
BL_INLINE Words levels_of(Words nibbles, const u8* tables) {
  const Words levels = load_as<Words>(tables);
#if defined(BL_AVX512)
  return Words(_mm512_permutexvar_epi8(__m512i(nibbles), __m512i(levels)));  // the repeats spare a mask
#elif defined(BL_AVX2)
  return Words(_mm256_shuffle_epi8(__m256i(levels), __m256i(nibbles & LOW_NIBBLES)));
#elif defined(__aarch64__)
  return Words(vqtbl1q_u8(uint8x16_t(levels), uint8x16_t(nibbles & LOW_NIBBLES)));
#else
  Bytes picked;
  for (int byte = 0; byte < VECTOR_BYTES; ++byte) picked[byte] = Bytes(levels)[Bytes(nibbles)[byte] & 15];
  return Words(picked);
#endif
}

#if defined(BL_AVX512)

// No gathers: an entry is two bytes, kept in two tables, and vpermi2b looks 64 codes up among 128 bytes at once.
// Four weights take a nibble each, and eight take two bits each.
template <class F>
class Codebook {
 public:
  BL_INLINE void open(PackedBlock<F>) {}

  BL_INLINE void octets(Words (&octets)[RUN_OCTETS], PackedBlock<F> block, const u8* entries, i64 run) const {
    BL_UNROLL for (int quad = 0; quad < RUN_QUADS / F::SPAN; ++quad) {
      const __m512i low = __m512i(block.codes(run, quad));
      __mmask64 bit_is_set[F::CODE_BITS] = {};
      bit_is_set[7] = _mm512_movepi8_mask(low);
      BL_UNROLL for (int bit = 8; bit < F::CODE_BITS; ++bit) {
        const u32 place = Layout<F>::code_place(QUAD * (run * (RUN_QUADS / F::SPAN) + quad), bit);
        bit_is_set[bit] =
            _mm512_test_epi8_mask(__m512i(block.word(place / 32)), __m512i(broadcast(EACH_BYTE << place % 8)));
      }
      const Shorts first = Shorts(look_up<F::CODE_BITS>(entries, low, bit_is_set));
      const Shorts second = Shorts(look_up<F::CODE_BITS>(entries + (1 << F::CODE_BITS), low, bit_is_set));
      const Words pairs[] = {Words((first & 0xFF) | second << 8), Words(first >> 8 | (second & 0xFF00))};
      BL_UNROLL for (int pair = 0; pair < 2; ++pair) {
        if constexpr (F::SPAN == 4) octets[2 * quad + pair] = pairs[pair];
        if constexpr (F::SPAN == 8)
          octets[2 * pair] = spread(pairs[pair], 0), octets[2 * pair + 1] = spread(pairs[pair], 1);
      }
    }
  }

 private:
  template <int BITS>
  static BL_INLINE __m512i look_up(const u8* table, __m512i low, const __mmask64* bit_is_set) {
    if constexpr (BITS == 8) {
      // A masked-off byte keeps its code, so the second lookup fills in what the first has left.
      const auto part = [&](int index) BL_INLINE_LAMBDA { return load_as<__m512i>(table + index * VECTOR_BYTES); };
      const __m512i half_done = _mm512_mask2_permutex2var_epi8(part(2), low, bit_is_set[7], part(3));
      return _mm512_mask2_permutex2var_epi8(part(0), half_done, _knot_mask64(bit_is_set[7]), part(1));
    } else {
      return _mm512_mask_blend_epi8(bit_is_set[BITS - 1], look_up<BITS - 1>(table, low, bit_is_set),
                                    look_up<BITS - 1>(table + (1 << (BITS - 1)), low, bit_is_set));
    }
  }

  // Byte n of an entry holds weights 4n, 4n + 2, 4n + 1 and 4n + 3, so the bytes that start at its bits 0, 2, 8 and
  // 10 have two neighbours in their nibbles.
  static BL_INLINE Words spread(Words pair, int entry) {
    const __m512i starts = _mm512_set1_epi64(0x2A282220'0A080200 + entry * 0x10101010'10101010);
    return Words(_mm512_multishift_epi64_epi8(starts, __m512i(pair))) & 0x33333333;
  }
};

#else

// The entries of the two 16-bit codes in each lane. A load for each is faster than a gather instruction on most
// processors that lack AVX-512.
BL_INLINE std::pair<Words, Words> look_up_pairs(const u32* entries, const u32* codes) {
  Vector<u32, 4> firsts[LANES / 4], seconds[LANES / 4];
  BL_UNROLL for (int lane = 0; lane < LANES; ++lane) {
    auto &first = firsts[lane / 4], &second = seconds[lane / 4];
    u32 two = codes[lane];
    asm("" : "+r"(two));  // one load for both
    if (lane % 4 == 0) first = Vector<u32, 4>{entries[two & 0xFFFF]}, second = Vector<u32, 4>{entries[two >> 16]};
    first[lane % 4] = entries[two & 0xFFFF], second[lane % 4] = entries[two >> 16];
#ifdef BL_AVX2
    asm volatile("" : "+x"(first), "+x"(second));  // in this order, or the compiler spills the codes
#endif
  }
#ifdef BL_AVX2
  return {Words(_mm256_set_m128i(__m128i(firsts[1]), __m128i(firsts[0]))),
          Words(_mm256_set_m128i(__m128i(seconds[1]), __m128i(seconds[0])))};
#else
  return {*firsts, *seconds};
#endif
}

// The codes of a block are first put together in memory, where scalar loads can reach them.
template <class F>
class Codebook {
 public:
  BL_INLINE void open(PackedBlock<F> block) {
    BL_UNROLL for (int quad = 0; quad < Layout<F>::CODES / QUAD; ++quad) {
      const int run = quad / (RUN_QUADS / F::SPAN), in_run = quad % (RUN_QUADS / F::SPAN);
      const Shorts low = Shorts(block.codes(run, in_run)), high = Shorts(block.template codes<8>(run, in_run));
      store_as(codes_[2 * quad], (low & 0xFF) | high << 8);
      store_as(codes_[2 * quad + 1], low >> 8 | (high & 0xFF00));
    }
  }

  // An entry is a word, of which half an octet fills the low half.
  BL_INLINE void octets(Words (&octets)[RUN_OCTETS], PackedBlock<F>, const u8* table, i64 run) const {
    BL_UNROLL for (int pair = 0; pair < RUN / F::SPAN / 2; ++pair) {
      const auto [first, second] =
          look_up_pairs(reinterpret_cast<const u32*>(table), codes_[run * (RUN / F::SPAN / 2) + pair]);
      if constexpr (F::SPAN == 4) octets[pair] = first | second << 16;
      if constexpr (F::SPAN == 8) octets[2 * pair] = first, octets[2 * pair + 1] = second;
    }
  }

 private:
  u32 codes_[Layout<F>::CODES / 2][LANES];
};

#endif

}  // namespace bitlane
