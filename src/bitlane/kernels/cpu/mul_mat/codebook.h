// Looking up the levels of table, grid and shifted formats. backends/cpu/mul_mat/tables.py writes the tables.
//
// An octet, eight weights, is looked up as a word of eight nibbles. A nibble's low bits number its magnitude, and
// with the sign as its next bit it picks one of 16 levels, just as the code of a table format does. The low nibbles
// are the even weights and the high ones the odd, which is why these formats take their activations interleaved.
// With AVX-512, IQ2 has a shorter way to its levels, in decoder.h.
#pragma once

#include "common/swar.h"
#include "cpu/mul_mat/layout.h"

namespace bitlane {

constexpr int LEVELS_BYTES = 64;  // the 16 levels, four times over; the codebook follows
constexpr int RUN_OCTETS = 4;

// A codebook of whole octets has at most four magnitudes.
template <class F>
constexpr int SIGN_BIT = F::SPAN == 8 ? 2 : 3;

// The level + zero that the low nibble of each byte picks. Every nibble is a number of BITS bits.
#if defined(BL_AVX512)
template <int BITS>
BL_INLINE Words levels_of(Words nibbles, const u8* levels) {
  return Words(_mm512_permutexvar_epi8(__m512i(nibbles), load_as<__m512i>(levels)));  // the repeats spare a mask
}
#elif defined(BL_AVX2)
template <int BITS>
BL_INLINE Words levels_of(Words nibbles, const u8* levels) {
  // Of a byte's high nibble, only the top bit is in the way.
  return Words(_mm256_shuffle_epi8(load_as<__m256i>(levels), __m256i(BITS == 4 ? nibbles & LOW_NIBBLES : nibbles)));
}
#elif defined(__aarch64__)
template <int BITS>
BL_INLINE Words levels_of(Words nibbles, const u8* levels) {
  return Words(vqtbl1q_u8(vld1q_u8(levels), uint8x16_t(nibbles) & 15));
}
#else
template <int BITS>
[[gnu::noinline]] Words levels_of(Words nibbles, const u8* levels) {
  const auto four = [&](u32 word) {
    return levels[word & 15] | levels[word >> 8 & 15] << 8 | levels[word >> 16 & 15] << 16 |
           u32(levels[word >> 24 & 15]) << 24;
  };
  return Words{four(nibbles[0]), four(nibbles[1]), four(nibbles[2]), four(nibbles[3])};
}
#endif

// Those of a word's low nibbles, and of its high ones.
template <int BITS>
BL_INLINE void both_levels(Words* quads, Words nibbles, const u8* levels) {
  quads[0] = levels_of<BITS>(nibbles, levels);
#if defined(BL_NEON)
  quads[1] = Words(vqtbl1q_u8(vld1q_u8(levels), uint8x16_t(nibbles) >> 4));
#else
  quads[1] = levels_of<BITS>(nibbles >> 4, levels);
#endif
}

#if defined(BL_AVX512)

// No gathers: an entry is two bytes, kept in two tables, and vpermi2b looks 64 codes up among 128 bytes at once.
// Four weights take a nibble each, and eight take two bits each.
template <class F>
class PermutedCodebook {
 public:
  BL_INLINE void open(PackedBlock<F>) {}

  // A word gets the entries of two neighbouring codes: an octet of IQ3, or two of IQ2.
  BL_INLINE void octets(Words* pairs, PackedBlock<F> block, const u8* entries, i64 run) const {
    BL_UNROLLED_FOR (int quad = 0; quad < RUN_QUADS / F::SPAN; ++quad) {
      const __m512i low = __m512i(block.codes(run, quad));
      __mmask64 bit_is_set[F::CODE_BITS] = {};
      bit_is_set[7] = _mm512_movepi8_mask(low);
      BL_UNROLLED_FOR (int bit = 8; bit < F::CODE_BITS; ++bit) {
        const u32 place = Layout<F>::code_place(QUAD * (run * (RUN_QUADS / F::SPAN) + quad), bit);
        bit_is_set[bit] =
            _mm512_test_epi8_mask(__m512i(block.word(place / 32)), __m512i(broadcast(EACH_BYTE << place % 8)));
      }
      const __m512i first = look_up<F::CODE_BITS>(entries, low, bit_is_set);
      const __m512i second = look_up<F::CODE_BITS>(entries + (1 << F::CODE_BITS), low, bit_is_set);
      // The whole entries of the even bytes' codes, and those of the odd ones.
      const __m512i neighbours = _mm512_set4_epi32(0x0E0F0C0D, 0x0A0B0809, 0x06070405, 0x02030001);
      pairs[2 * quad] = Words(_mm512_mask_shuffle_epi8(first, 0xAAAAAAAA'AAAAAAAA, second, neighbours));
      pairs[2 * quad + 1] = Words(_mm512_mask_shuffle_epi8(second, 0x55555555'55555555, first, neighbours));
    }
  }

  static BL_INLINE Words with_signs(Words octet, Words signs) {
    return octet ^ ((octet ^ signs) & EACH_NIBBLE << SIGN_BIT<F>);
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
};

#endif

// A load and an insert for each entry, which on most processors is faster than a gather instruction. An entry is a
// word, or half a word if it is half an octet.
template <class F>
class LoadedCodebook {
  using Entry = std::conditional_t<F::SPAN == 4, u16, u32>;
  static constexpr int RUN_WORDS = RUN_QUADS / F::SPAN, PER_OCTET = 8 / F::SPAN;
  static constexpr int PARTS = VECTOR_BYTES / 16, PER_PART = 16 / sizeof(Entry);
  using Part = Vector<Entry, PER_PART>;

 public:
  // Codes of over 8 bits are put together in memory, where scalar loads reach them.
  BL_INLINE void open(PackedBlock<F> block) {
    BL_UNROLLED_FOR (int quad = 0; F::CODE_BITS > 8 && quad < Layout<F>::CODES / QUAD; ++quad) {
      const Bytes low = Bytes(block.codes(quad / RUN_WORDS, quad % RUN_WORDS));
      const Bytes high = Bytes(block.template codes<8>(quad / RUN_WORDS, quad % RUN_WORDS));
      store_as(codes_[quad][0], interleave<1, 0>(low, high));
      store_as(codes_[quad][1], interleave<1, 1>(low, high));
    }
  }

  BL_INLINE void octets(Words (&octets)[RUN_OCTETS], PackedBlock<F> block, const u8* table, i64 run) const {
    constexpr int WIDTH = F::CODE_BITS == 8 ? 8 : 16;
    const Entry* entries = reinterpret_cast<const Entry*>(table);
    const u8* bytes = pinned(block.bytes + run * RUN_WORDS * VECTOR_BYTES);
    const auto* codes = pinned(codes_ + run * RUN_WORDS);
    Part parts[RUN_OCTETS][PARTS];
    BL_UNROLLED_FOR (int at = 0; at < RUN_WORDS * VECTOR_BYTES; at += 2) {
      const int quad = at / VECTOR_BYTES, byte = at % VECTOR_BYTES;
      u64 two = WIDTH == 8 ? load_as<u16>(bytes + at) : load_as<u32>(&codes[quad][byte / 8 % 2][byte / 16][byte % 8]);
      asm("" : "+r"(two));  // loads are the bottleneck, so one must serve both codes
      const int code = QUAD * quad + byte / 2 % 2, element = byte / QUAD * PER_OCTET + code % PER_OCTET;
      insert(parts[code / PER_OCTET], element, entries[two & ((1 << WIDTH) - 1)]);
      insert(parts[(code + 2) / PER_OCTET], element, entries[two >> WIDTH]);
    }
    BL_UNROLLED_FOR (int octet = 0; octet < RUN_OCTETS; ++octet) octets[octet] = joined(parts[octet]);
  }

  static BL_INLINE Words with_signs(Words octet, Words signs) { return octet | (signs & EACH_NIBBLE << SIGN_BIT<F>); }

 private:
  static BL_INLINE void insert(Part* parts, int element, Entry entry) {
    Part part = element % PER_PART ? parts[element / PER_PART] : Part{};
    part[element % PER_PART] = entry;
    parts[element / PER_PART] = part;
  }

  static BL_INLINE Words joined(const Part* parts) {
#if defined(BL_PORTABLE) || defined(BL_NEON)
    return Words(*parts);
#else
    const auto two = [&](int first) BL_INLINE_LAMBDA {
      return _mm256_set_m128i(__m128i(parts[first + 1]), __m128i(parts[first]));
    };
#if defined(BL_AVX2)
    return Words(two(0));
#else
    return Words(_mm512_inserti64x4(_mm512_castsi256_si512(two(0)), two(2), 1));
#endif
#endif
  }

  u16 codes_[Layout<F>::CODES / QUAD][2][PARTS][8];
};

// Permutes take time in proportion to the size of the codebook, and lose beyond 1,024 entries.
template <class F>
#if defined(BL_AVX512)
using Codebook = std::conditional_t<F::CODE_BITS <= 10, PermutedCodebook<F>, LoadedCodebook<F>>;
#else
using Codebook = LoadedCodebook<F>;
#endif

}  // namespace bitlane
