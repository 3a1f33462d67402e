// How packed weights lie in a GPU's memory. One rule gives every format its layout, with no spare bits.
//
// A matrix is cut into tiles of 8 rows by 256 weights, which follow each other along the rows. Four lanes share a
// row of a tile: of each group of 32 weights, part p has the octet 8p to 8p + 7. That is how tensor cores take their
// operands. A tile is 8 headers, with each row's scales, then 32 records, with the codes and signs of each lane's eight
// octets. Both are stored as planes of up to 16 bytes an owner, so neighbours read neighbouring bytes.
//
// A band's last tile is cut short of the planes that would hold only padding. Kernels read it whole all the same: what
// they find there has scales of zero.
#pragma once

#include "formats/decode.h"
#include "gpu/intrinsics.h"

namespace bitlane {

constexpr int TILE_ROWS = 8, TILE_WIDTH = 256, PARTS = 4, OCTET = 8, OCTETS = 8, GROUP_WIDTH = PARTS * OCTET;

// The size of the plane that holds byte `byte` of a record: 16 while that many are left, then 8, 4, 2 and 1.
BL_INLINE constexpr int plane_bytes(int record_bytes, int byte) {
  int size = 16;
  while (byte / size * size + size > record_bytes) size /= 2;
  return size;
}

// The small planes come first, so that a record ends with the codes of its last octets.
BL_INLINE constexpr int place_in_planes(int record_bytes, int owners, int owner, int byte) {
  const int size = plane_bytes(record_bytes, byte);
  return (byte / size * size + record_bytes % 16) % record_bytes * owners + owner * size + byte % size;
}

template <class F>
struct Layout {
  static constexpr int BLOCKS = TILE_WIDTH / F::WEIGHTS, BYTES = TILE_ROWS * BLOCKS * F::BYTES;
  static constexpr bool TRITS = F::FAMILY == Family::trits;
  // Where scales come every 16 weights, parts 0 and 1 have one and parts 2 and 3 the next.
  static constexpr int HALVES = GROUP_WIDTH / F::GROUP;
  // Codes around zero are stored in two's complement, and decode to the top bits of a byte with no subtraction.
  static constexpr bool CENTRED = F::FAMILY == Family::linear && 2 * F::ZERO == 1 << F::CODE_BITS;
  // A code of one bit is stored as a sign. Over a set bit, that makes a byte of +-64.
  static constexpr bool ONLY_SIGNS = F::CODE_BITS == 1;
  static constexpr int LEVEL_SHIFT = ONLY_SIGNS ? 6 : CENTRED ? 8 - F::CODE_BITS : 0;

  // A record, in bits. TQ1_0's first 32 bytes belong to one part each, and the other 20 are in the header.
  static constexpr bool OWN_SIGNS = F::SIGN_SPAN == OCTET;
  static constexpr int CODES = TRITS ? OCTET : OCTETS * OCTET / F::SPAN;
  static constexpr int CODES_AT = OWN_SIGNS * OCTETS * F::SIGN_BITS;
  static constexpr int RECORD_BYTES = (CODES_AT + CODES * F::CODE_BITS) / 8;

  // IQ3_S keeps the ninth bits of its codes apart.
  static constexpr bool SPLIT_CODES = F::SPAN == 4 && F::CODE_BITS == 9;
  // A linear code of 3, 5 or 6 bits is cut in two slices, whose widths are powers of two.
  static constexpr int LOW_SLICE = F::CODE_BITS >= 8 ? 8 : F::CODE_BITS >= 4 ? 4 : lesser(F::CODE_BITS, 2);

  // A header, in bits.
  static constexpr int SHARED_CODES = TRITS ? 20 : 0;
  static constexpr int SCALES_AT = 8 * SHARED_CODES;
  static constexpr int MINS_AT = SCALES_AT + HALVES * OCTETS * F::SCALE_BITS;
  static constexpr int SIGNS_AT = MINS_AT + HALVES * OCTETS * F::MIN_BITS;
  static constexpr int D_AT = SIGNS_AT + !OWN_SIGNS * OCTETS;
  static constexpr int OFFSETS_AT = D_AT + BLOCKS * F::D_BITS;
  static constexpr int HEADER_BYTES = (OFFSETS_AT + BLOCKS * F::OFFSET_BITS) / 8;
  static constexpr int RECORDS_AT = TILE_ROWS * HEADER_BYTES;  // in bytes
  static_assert(RECORDS_AT % 16 == 0 && RECORDS_AT + WARP * RECORD_BYTES == BYTES);

  // Where a bit of a record's code number `code` lies.
  static BL_INLINE constexpr int code_bit(int code, int bit) {
    if constexpr (F::FAMILY == Family::linear) {
      // Four neighbours share a word of a slice, a byte each, so one shift and mask frees them all.
      const bool high = bit >= LOW_SLICE;
      const int quad = code / 4 * (high ? F::CODE_BITS - LOW_SLICE : LOW_SLICE);
      return high * (CODES - 1) * LOW_SLICE + quad / 8 * 32 + code % 4 * 8 + quad % 8 + bit;
    } else if constexpr (F::FAMILY == Family::table) {
      // Three bits are a byte permute's selector. The top bits of an octet's first four are the top bits of its bytes.
      return bit < 3 ? 4 * code + bit : code / 8 * 32 + code % 4 * 8 + (code % 8 < 4 ? 7 : 3);
    } else if constexpr (SPLIT_CODES) {
      // Eight low bits, and a ninth that a shift by the number of its pair of codes makes the top bit of a byte.
      return CODES_AT + (bit < 8 ? 8 * code + bit : 8 * CODES + code % 2 * 8 + 7 - code / 2);
    } else {
      return CODES_AT + code * F::CODE_BITS + bit;
    }
  }

  // The signs of four octets share a word, one in each nibble. This is the weight that nibble n is for.
  // The top bits of nibbles are read as the top bits of bytes, so there the two quads take turns.
  static BL_INLINE constexpr int signed_weight(int octet, int n) {
    return F::SPAN == 4 && octet % 4 == 3 ? n % 2 * 4 + n / 2 : n;
  }
  static BL_INLINE constexpr int sign_bit(int octet, int n) { return (octet / 4 * F::SIGN_BITS + n) * 4 + octet % 4; }
};

// A warp starts copying a tile to shared memory. Its lanes line up with cache lines, not with the tile: eight lanes
// that straddle two lines would double the requests to L2.
template <class F>
BL_INLINE void copy_tile(u8* shared, const u8* global, bool wanted = true) {
  constexpr int BYTES = Layout<F>::BYTES, LINE = 128, MOST_SKEW = BYTES % LINE ? LINE - 16 : 0;
  const int mine = 16 * lane_index() - (MOST_SKEW ? u32(u64(global)) % LINE : 0);
  shared += pinned(mine), global = pinned(global + mine);
#pragma unroll
  for (int at = 0; at < BYTES + MOST_SKEW; at += 16 * WARP) {
    const bool inside = (at > 0 || mine >= 0) & (at + 16 * WARP <= BYTES || mine < BYTES - at);
    copy_async_if(wanted & inside, shared + at, global + at);
  }
}

}  // namespace bitlane
