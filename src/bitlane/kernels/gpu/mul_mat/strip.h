// A lane's share of a tile, in registers, and how it decodes to int8 levels and scales.
//
// Callers unroll their loops over octets, so every bit position here is a constant.
#pragma once

#include "gpu/mul_mat/layout.h"

namespace bitlane {

using Octet = Pack<u32, 2>;  // eight signed bytes

BL_INLINE u32 shift_left(u32 word, int count) { return count >= 0 ? word << count : word >> -count; }

template <int BYTES, int OWNERS>
struct Record {
  // An odd last byte has a register to itself: merging it as it loads would wait for the load.
  u32 words[(BYTES + 2) / 4 + 1], last_byte;

  // The planes start AT bytes into the tile.
  template <int AT, int FIRST = 0>
  BL_INLINE void load(const u8* tile, u32 owner) {
    if constexpr (FIRST < BYTES) {
      constexpr int SIZE = plane_bytes(BYTES, FIRST);
      const auto mine = [&]<class T>(T) {
        return load_streaming(element(reinterpret_cast<const T*>(tile), owner) + (AT + FIRST * OWNERS) / SIZE);
      };
      if constexpr (SIZE == 1) last_byte = mine(u8{});
      if constexpr (SIZE == 2) words[FIRST / 4] = mine(u16{});
      if constexpr (SIZE >= 4) {
        const auto plane = mine(Pack<u32, SIZE / 4>{});
#pragma unroll
        for (int i = 0; i < SIZE / 4; ++i) words[FIRST / 4 + i] = plane[i];
      }
      load<AT, FIRST + SIZE>(tile, owner);
    }
  }

  BL_INLINE u32 word(int i) const {
    if (i < BYTES / 4 || BYTES % 2 == 0) return words[i];
    return BYTES % 4 == 1 ? last_byte : words[i] | last_byte << 16;
  }

  // Bits from `first` on, moved to bit `to`. Only `width` of them are sure, and those around them are not cleared.
  BL_INLINE u32 window(int first, int width, int to = 0) const {
    const int index = first / 32, shift = first % 32;
    if (shift + width <= 32) return shift_left(word(index), to - shift);
    return funnel_shift(word(index), word(index + 1), shift - to);
  }

  BL_INLINE u32 field(int first, int width) const { return window(first, width) & ((1u << width) - 1); }
};

// As the plan lays a codebook out: 16 bytes of levels that byte permutes pick from, then a word for each code.
// That word is four magnitudes, or eight nibbles that pick levels.
struct StoredCodebook {
  Pack<u32, 4> levels;
  u32 entries[1];
};

// With 32 copies of each entry, every lane reads a shared memory bank of its own.
template <class F, int COPIES>
struct Codebook {
  static constexpr int ENTRIES = F::SPAN > 1 ? 1 << F::CODE_BITS : 0, WORDS = ENTRIES * COPIES;
  static constexpr int ENTRY_SHIFT = COPIES == 32 ? 7 : COPIES == 16 ? 6 : COPIES == 8 ? 5 : COPIES == 4 ? 4 : 2;
  Pack<u32, 4> levels;
  const u32* entries;

  // One copy is read where it lies. More go to the start of dynamic shared memory, and need a barrier before use.
  BL_INLINE Codebook(const StoredCodebook* stored) : entries(COPIES > 1 ? dynamic_shared<u32>() : stored->entries) {
    if constexpr (F::FAMILY == Family::table || F::SPAN == OCTET) levels = stored->levels;
    if constexpr (COPIES > 1) {
      constexpr u32 PACKS = COPIES / 4;
      for (u32 code = threadIdx.x; code < ENTRIES; code += blockDim.x) {
        const u32 entry = stored->entries[code];
        const Pack<u32, 4> copies = {entry, entry, entry, entry};
#pragma unroll
        for (u32 i = 0; i < PACKS; ++i)  // neighbours start at different banks
          dynamic_shared<Pack<u32, 4> >()[code * PACKS + (i + code * PACKS / 8) % PACKS] = copies;
      }
    }
  }

  // The code starts at bit ENTRY_SHIFT of `window`.
  BL_INLINE u32 entry(u32 window) const {
    const u32 offset = mask_and_merge(window, (ENTRIES - 1) << ENTRY_SHIFT, threadIdx.x % COPIES * 4);
    return *reinterpret_cast<const u32*>(reinterpret_cast<const u8*>(entries) + offset);
  }
};

// A weight is unit() * scale(octet, half) * its level + min_unit() * min(octet, half).
// Scales and mins are integers where a block fills the tile's row, and floats where blocks are small.
template <class F>
struct Strip {
  using L = Layout<F>;
  static constexpr bool HAS_MIN = F::OFFSET_BITS > 0, ONE_BLOCK = L::BLOCKS == 1;
  Record<L::RECORD_BYTES, WARP> record;
  Record<L::HEADER_BYTES, TILE_ROWS> header;

  BL_INLINE void load(const u8* tile, int row, int part) {
    record.template load<0>(tile, row * PARTS + part);
    header.template load<WARP * L::RECORD_BYTES>(tile, row);
  }

  static BL_INLINE int half_of(int part) { return L::HALVES == 2 ? part / 2 : 0; }

  BL_INLINE float unit() const { return (ONE_BLOCK ? d(0) : 1) * (1.0f / (1 << L::LEVEL_SHIFT)); }
  BL_INLINE float min_unit() const { return ONE_BLOCK ? offset(0) : 1; }

  BL_INLINE auto scale(int octet, int half) const {
    int scale = 1;
    if constexpr (F::SCALE_BITS > 0) scale = F::scale_value(of_group(L::SCALES_AT, F::SCALE_BITS, octet, half));
    if constexpr (ONE_BLOCK)
      return scale;
    else
      return d(octet * GROUP_WIDTH / F::WEIGHTS) * scale;
  }

  BL_INLINE auto min(int octet, int half) const {
    if constexpr (ONE_BLOCK)
      return int(of_group(L::MINS_AT, F::MIN_BITS, octet, half));
    else
      return offset(octet);
  }

  template <class Book>
  BL_INLINE Octet levels(int octet, int part, const Book& book) const {
    if constexpr (F::FAMILY == Family::linear) return {linear(2 * octet), linear(2 * octet + 1)};
    if constexpr (F::FAMILY == Family::trits) return {trits(2 * octet, part), trits(2 * octet + 1, part)};
    if constexpr (F::FAMILY == Family::table) {
      const u32 codes = record.word(octet), selectors = codes & 0x77777777;
      return {table(book.levels, selectors, codes), table(book.levels, selectors >> 16, codes << 4)};
    }
    if constexpr (F::SPAN == 4) {
      const u32 signs = this->signs(octet / 4);
      return {with_signs(entry(2 * octet, book), signs << (7 - octet % 4)),
              with_signs(entry(2 * octet + 1, book), signs << (3 - octet % 4))};
    }
    if constexpr (F::SPAN == OCTET) {
      // The first four levels are positive, or shifted up. A sign moves its nibble's choice to the second four.
      u32 selectors = entry(octet, book), first = book.levels[0];
      if constexpr (F::FAMILY == Family::grid)
        selectors = mask_and_merge(shift_left(signs(octet / 4), 2 - octet % 4), 0x44444444, selectors);
      else if (L::OWN_SIGNS ? record.field(octet, 1) : header.field(L::SIGNS_AT + octet, 1))
        first = book.levels[1];
      return {permute_bytes(first, book.levels[1], selectors), permute_bytes(first, book.levels[1], selectors >> 16)};
    }
  }

 private:
  BL_INLINE float d(int block) const {
    return F::d_value(F::D_BITS ? header.field(L::D_AT + block * F::D_BITS, F::D_BITS) : 0);
  }

  BL_INLINE float offset(int block) const {
    return F::OFFSET_SIGN * to_float(f16{u16(header.field(L::OFFSETS_AT + 16 * block, 16))});
  }

  // `half` may differ between lanes, so four fields are chosen at once.
  BL_INLINE u32 of_group(int at, int width, int octet, int half) const {
    if constexpr (L::HALVES == 1) return header.field(at + octet * width, width);
    const int first = at + octet / 4 * 4 * width;
    const u32 four = half ? header.window(first + OCTETS * width, 4 * width) : header.window(first, 4 * width);
    return four >> octet % 4 * width & ((1u << width) - 1);
  }

  BL_INLINE u32 linear(int quad) const {
    const auto slice = [&](int bit, int width, u32 rest) {
      const int from = L::code_bit(4 * quad, bit), to = bit + L::LEVEL_SHIFT;
      return mask_and_merge(shift_left(record.word(from / 32), to - from % 32), LOW_BITS * ((1 << width) - 1) << to,
                            rest);
    };
    u32 codes = L::LOW_SLICE == 8 ? record.word(quad) : slice(0, L::LOW_SLICE, 0);
    if constexpr (F::CODE_BITS > L::LOW_SLICE) codes = slice(L::LOW_SLICE, F::CODE_BITS - L::LOW_SLICE, codes);
    return F::ZERO && !L::CENTRED ? vsub4(codes, F::ZERO * LOW_BITS) : codes;
  }

  // Trit::of for four bytes, two at a time with 16 bits each to multiply in.
  BL_INLINE u32 trits(int quad, int part) const {
    constexpr int OWN_QUADS = 10;
    constexpr u32 EVEN = 0x00FF00FF, DIGITS = 0x03000300;
    constexpr u64 POWERS_OF_3 = 0x51'1B'09'03'01;
    u32 bytes = record.word(quad % 2);
    int place = quad / 2;
    if (quad >= OWN_QUADS) {
      const Trit trit = F::trit(quad / 2 * GROUP_WIDTH + part * OCTET + quad % 2 * 4);
      place = trit.place;
#pragma unroll
      for (int i = 0; i < L::SHARED_CODES / 4; ++i) bytes = trit.code == GROUP_WIDTH + 4 * i ? header.word(i) : bytes;
    }
    const u32 power = u8(POWERS_OF_3 >> 8 * place);
    const auto digits = [=](u32 pair) { return ((pair & EVEN) * power & EVEN) * 3 & DIGITS; };
    return vsub4(digits(bytes) >> 8 | digits(bytes >> 8), F::ZERO * LOW_BITS);
  }

  static BL_INLINE u32 table(const Pack<u32, 4>& levels, u32 selectors, u32 top_bits) {
    const u32 upper = spread_top_bits(top_bits);
    return (permute_bytes(levels[0], levels[1], selectors) & ~upper) |
           (permute_bytes(levels[2], levels[3], selectors) & upper);
  }

  template <class Book>
  BL_INLINE u32 entry(int code, const Book& book) const {
    return book.entry(record.window(L::code_bit(code, 0), F::CODE_BITS, Book::ENTRY_SHIFT));
  }

  // All 32 signs of four octets.
  BL_INLINE u32 signs(int four) const {
    if constexpr (F::SIGN_BITS == 8) return record.word(four);
    const u32 running_parity = record.field(28 * four, 28);
    return running_parity ^ running_parity << 4;
  }

  static BL_INLINE u32 with_signs(u32 magnitudes, u32 top_bits) {
    const u32 negative = spread_top_bits(top_bits);
    // All of IQ3_S's magnitudes are odd, and negating an odd number flips every bit but the lowest.
    return is_same<F, IQ3_S> ? magnitudes ^ (negative & ~LOW_BITS) : negate_bytes(magnitudes, negative);
  }
};

}  // namespace bitlane
