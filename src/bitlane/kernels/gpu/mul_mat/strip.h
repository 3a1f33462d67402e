// A strip is a lane's share of a tile, in registers. This is how it decodes to int8 levels and scales.
//
// Callers unroll their loops over octets, so every bit position here is a constant.
#pragma once

#include "gpu/mul_mat/codebook.h"
#include "gpu/mul_mat/layout.h"

namespace bitlane {

using Octet = Pack<u32, 2>;  // eight signed bytes

// Floats near 1.5 * 2^23 are one apart, so adding a small integer to these bits adds it to that float.
constexpr float INTEGER_BIAS = 0x1.8p23f;
constexpr int INTEGER_BIAS_BITS = 0x4B400000;

BL_INLINE u32 shift_left(u32 word, int count) { return count >= 0 ? word << count : word >> -count; }

// A lane's record or a row's header, gathered from its planes.
template <int BYTES, int OWNERS>
struct Record {
  static constexpr int WORDS = (BYTES + 3) / 4;
  u32 words[WORDS];

  template <int FIRST = 0>
  BL_INLINE void load(const u8* planes, u32 owner) {
    if constexpr (FIRST < BYTES) {
      constexpr int SIZE = plane_bytes(BYTES, FIRST);
      const u8* mine = planes + place_in_planes(BYTES, OWNERS, 0, FIRST) + owner * SIZE;
      if constexpr (SIZE == 1) words[FIRST / 4] = (FIRST % 4 ? words[FIRST / 4] : 0) + (*mine << FIRST % 4 * 8);
      if constexpr (SIZE == 2) words[FIRST / 4] = *reinterpret_cast<const u16*>(mine);
      if constexpr (SIZE >= 4) {
        const auto plane = *reinterpret_cast<const Pack<u32, SIZE / 4>*>(mine);
#pragma unroll
        for (int i = 0; i < SIZE / 4; ++i) words[FIRST / 4 + i] = plane[i];
      }
      load<FIRST + SIZE>(planes, owner);
    }
  }

  // Without its first `count` fields, which are at most three and may differ between lanes.
  BL_INLINE Record skipping(int count, int width) const {
    const auto word = [&](int i) { return i < WORDS ? words[i] : 0; };
    Record rest;
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      const bool far = width == 16 && count >= 2;
      rest.words[i] = funnel_shift(far ? word(i + 1) : word(i), far ? word(i + 2) : word(i + 1), count * width % 32);
    }
    return rest;
  }

  // Bits from `first` on, moved to bit `to`. Only `width` of them are sure, and those around them are not cleared.
  BL_INLINE u32 window(int first, int width, int to = 0) const {
    const int index = first / 32, shift = first % 32;
    if (shift + width <= 32) return shift_left(words[index], to - shift);
    return funnel_shift(words[index], words[index + 1], shift - to);
  }

  BL_INLINE u32 field(int first, int width) const { return window(first, width) & ((1u << width) - 1); }
};

// A weight is unit() * scale(group) * its level + min_unit() * min(group), where a group is F::GROUP weights.
// Scales and mins are integers where a block fills the tile's row, and floats where blocks are small.
template <class F>
struct Strip {
  using L = Layout<F>;
  static constexpr bool HAS_MIN = F::OFFSET_BITS > 0, ONE_BLOCK = L::BLOCKS == 1;
  Record<L::RECORD_BYTES, WARP> record;
  Record<L::HEADER_BYTES, TILE_ROWS> header;

  BL_INLINE void load(const u8* tile, int row, int part) {
    record.load(tile + L::RECORDS_AT, row * PARTS + part);
    header.load(tile, row);
  }

  // A part's octet n lies in group n * HALVES + half_of(part).
  static BL_INLINE int half_of(int part) { return L::HALVES == 2 ? part / 2 : 0; }

  BL_INLINE float unit() const { return (ONE_BLOCK ? d(0, 0) : 1) * (1.0f / (1 << L::LEVEL_SHIFT)); }
  BL_INLINE float min_unit() const { return ONE_BLOCK ? offset(0, 0) : 1; }

  // Of group `group + next`. The first is a constant. The second may differ between lanes, and only fills low bits
  // of the first that are zero: at most two.
  BL_INLINE auto scale(int group, int next) const {
    int scale = 1;
    if constexpr (F::SCALE_BITS > 0) scale = F::scale_value(item(L::SCALES_AT, F::SCALE_BITS, group, next));
    if constexpr (ONE_BLOCK)
      return scale;
    else
      return d(group, next) * scale;
  }

  BL_INLINE auto min(int group, int next) const {
    if constexpr (ONE_BLOCK)
      return int(item(L::MINS_AT, F::MIN_BITS, group, next));
    else
      return offset(group, next);
  }

  // The same integers plus INTEGER_BIAS_BITS, which spares a conversion.
  BL_INLINE int biased_scale(int group, int next) const {
    constexpr int FIRST = F::scale_value(0), STEP = F::scale_value(1) - FIRST;
    if constexpr (F::SCALE_BITS == 8) return scale(group, next) + INTEGER_BIAS_BITS;
    return biased_item(L::SCALES_AT, F::SCALE_BITS, group, next, STEP, FIRST);
  }

  BL_INLINE int biased_min(int group, int next) const {
    return biased_item(L::MINS_AT, F::MIN_BITS, group, next, 1, 0);
  }

  template <class Book>
  BL_INLINE Octet levels(int octet, int part, const Book& book) const {
    if constexpr (F::FAMILY == Family::linear) return {linear(2 * octet), linear(2 * octet + 1)};
    if constexpr (F::FAMILY == Family::trits) return {trits(2 * octet, part), trits(2 * octet + 1, part)};
    if constexpr (F::FAMILY == Family::table) {
      const u32 codes = record.words[octet], selectors = codes & 0x77777777;
      return {table(book.levels, selectors, codes), table(book.levels, selectors >> 16, codes << 4)};
    }
    if constexpr (F::SPAN == 4) {
      const u32 signs = this->signs(octet / 4);
      const auto quad = [&](int which) {
        return with_signs(entry(2 * octet + which, book), negative(signs, octet % 4, which, book.levels));
      };
      return {quad(0), quad(1)};
    }
    if constexpr (F::SPAN == OCTET) {
      // The first four levels are positive, or shifted up. A sign moves its nibble's choice to the second four.
      u32 selectors = entry(octet, book), first = book.levels[0], second = book.levels[1];
      if constexpr (F::FAMILY == Family::grid)
        selectors = mask_and_merge(shift_left(signs(octet / 4), 2 - octet % 4), 0x44444444, selectors);
      else if (L::OWN_SIGNS ? record.field(octet, 1) : header.field(L::SIGNS_AT + octet, 1))
        first = second;
      return {permute_bytes(first, second, selectors), permute_bytes(first, second, add_item<u16>(0, selectors, 1, 1))};
    }
  }

 private:
  BL_INLINE u32 item(int at, int width, int index, int next) const {
    return header.skipping(next, width).field(at + index * width, width);
  }

  // INTEGER_BIAS_BITS + first + step * the item. One mask frees four nibbles at once.
  BL_INLINE int biased_item(int at, int width, int index, int next, int step, int first) const {
    const auto rest = header.skipping(next, width);
    const int bit = at + index * width;
    if (width == 4)
      return add_item<u8>(INTEGER_BIAS_BITS + first, rest.words[bit / 32] >> bit % 8 & 15 * LOW_BITS, bit % 32 / 8,
                          step);
    if (step == 1) return mask_and_merge(rest.window(bit, width), (1 << width) - 1, INTEGER_BIAS_BITS) + first;
    return INTEGER_BIAS_BITS + first + step * rest.field(bit, width);
  }

  BL_INLINE float d(int group, int next) const {
    constexpr u32 GROUPS = F::WEIGHTS / F::GROUP;
    return F::d_value(F::D_BITS ? item(L::D_AT, F::D_BITS, group / GROUPS, GROUPS < 4 ? next / GROUPS : 0) : 0);
  }

  BL_INLINE float offset(int block, int next) const {
    return F::OFFSET_SIGN * to_float(f16{u16(item(L::OFFSETS_AT, 16, block, next))});
  }

  BL_INLINE u32 linear(int quad) const {
    const auto slice = [&](int bit, int width, u32 rest) {
      const int from = L::code_bit(4 * quad, bit), to = bit + L::LEVEL_SHIFT + L::ONLY_SIGNS;
      return mask_and_merge(shift_left(record.words[from / 32], to - from % 32), LOW_BITS * ((1 << width) - 1) << to,
                            rest);
    };
    u32 codes = L::LOW_SLICE == 8 ? record.words[quad] : slice(0, L::LOW_SLICE, L::ONLY_SIGNS * 64 * LOW_BITS);
    if constexpr (F::CODE_BITS > L::LOW_SLICE) codes = slice(L::LOW_SLICE, F::CODE_BITS - L::LOW_SLICE, codes);
    // Codes are small, so adding 128 - ZERO carries nothing out of a byte.
    return F::ZERO && !L::CENTRED ? (codes + (128 - F::ZERO) * LOW_BITS) ^ TOP_BITS : codes;
  }

  // Trit::of for four bytes, two at a time with 16 bits each to multiply in.
  BL_INLINE u32 trits(int quad, int part) const {
    constexpr int OWN_QUADS = 10;
    constexpr u32 EVEN = 0x00FF00FF, DIGITS = 0x03000300;
    constexpr u64 POWERS_OF_3 = 0x51'1B'09'03'01;
    u32 bytes = record.words[quad % 2];
    int place = quad / 2;
    if (quad >= OWN_QUADS) {
      const Trit trit = F::trit(quad / 2 * GROUP_WIDTH + part * OCTET + quad % 2 * 4);
      place = trit.place;
#pragma unroll
      for (int i = 0; i < L::SHARED_CODES / 4; ++i) bytes = trit.code == GROUP_WIDTH + 4 * i ? header.words[i] : bytes;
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
    constexpr u32 STRIDE = 1 << Book::ENTRY_SHIFT;
    const int first = L::code_bit(code, 0), byte = first % 32 / 8;
    if constexpr (F::CODE_BITS == 8) {
      return book.entry(add_item<u8>(book.own_offset(), record.words[first / 32], byte, STRIDE));
    } else if constexpr (L::SPLIT_CODES) {
      const u32 pair =
          widen_bytes(record.words[first / 32], byte / 2 * 2, record.words[L::code_bit(0, 8) / 32] << code / 2);
      return book.entry(add_item<i16>(book.own_offset() + 256 * STRIDE, pair, code % 2, STRIDE));
    } else {
      const u32 window = record.window(first, F::CODE_BITS, Book::ENTRY_SHIFT);
      return book.entry(mask_and_merge(window, (Book::ENTRIES - 1) * STRIDE, book.own_offset()));
    }
  }

  // All 32 signs of four octets.
  BL_INLINE u32 signs(int four) const {
    if constexpr (F::SIGN_BITS == 8) return record.words[four];
    const u32 running_parity = record.field(28 * four, 28);
    return running_parity ^ running_parity << 4;
  }

  // 0xFF for each negative weight of a quad. Three bits of a nibble need no shift: they pick from eight masks that
  // depend on the wanted bit alone. On NVIDIA the fourth bit spreads a byte's sign, which leaves a mask alone.
  static BL_INLINE u32 negative(u32 signs, int bit, int quad, const Pack<u32, 4>& masks) {
    if (bit == 3) return spread_top_bits(signs << (4 - 4 * quad));
    return permute_bytes(bit == 2 ? 0 : masks[bit], bit == 2 ? ~0u : masks[bit], signs >> 16 * quad);
  }

  static BL_INLINE u32 with_signs(u32 magnitudes, u32 negative) {
    // All of IQ3_S's magnitudes are odd, and negating an odd number flips every bit but the lowest.
    return is_same<F, IQ3_S> ? magnitudes ^ (negative & ~LOW_BITS) : negate_bytes(magnitudes, negative);
  }
};

}  // namespace bitlane
