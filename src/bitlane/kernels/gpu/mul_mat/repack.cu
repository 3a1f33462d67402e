// Moves every bit of GGUF blocks to its place in the tiles of layout.h, or back. A thread owns one row of a tile.
#include "gpu/mul_mat/layout.h"

namespace bitlane {

// A record or a header, and the direction in which fields go. What they go to starts as zeros.
struct Mover {
  bool packing;
  u8* bytes;

  // Stores bit n of `value` at `place`, or fills it from there.
  BL_INLINE void move_bit(u32& value, int n, int place) const {
    u8& byte = bytes[place / 8];
    if (packing) byte |= (value >> n & 1) << place % 8;
    if (!packing) value |= (byte >> place % 8 & 1) << n;
  }

  template <class Field, class Place>
  BL_INLINE void scatter(u8* block, Field field, int width, Place place, u32 flipped = 0) const {
    u32 value = packing ? field.read(block) ^ flipped : 0;
#pragma unroll 1
    for (int n = 0; n < width; ++n) move_bit(value, n, place(n));
    if (!packing) field.write(block, value ^ flipped);
  }

  template <class Field>
  BL_INLINE void move(u8* block, Field field, int width, int first) const {
    scatter(block, field, width, [=](int n) { return first + n; });
  }
};

// Seven signs are stored as their running parity. Each sign is then the xor of two neighbours, the eighth included.
template <class F>
BL_INLINE void move_signs(const Mover& record, u8* block, Bits field, int octet) {
  const u32 signs = record.packing ? field.read(block) : 0;
  u32 restored = 0, previous = 0;
#pragma unroll 1
  for (int n = 0; n < F::SIGN_BITS; ++n) {
    const int weight = Layout<F>::signed_weight(octet, n);
    u32 stored = record.packing ? (signs >> weight & 1) ^ previous : 0;
    record.move_bit(stored, 0, Layout<F>::sign_bit(octet, n));
    restored |= (stored ^ previous) << weight;
    if (F::SIGN_BITS == 7) previous = stored;
  }
  if (!record.packing) field.write(block, restored);
}

// The octet that starts at weight `first` of its block.
template <class F>
BL_INLINE void move_octet(const Mover& record, u8* block, int first, int octet) {
  using L = Layout<F>;
  u32 flipped = 0;
  if constexpr (L::SPLIT_CODES) flipped = 256;  // the ninth bit is read as a sign
  if constexpr (L::CENTRED) flipped = F::SIGNED_CODE ? 0 : F::ZERO;
  constexpr int CODES = OCTET / F::SPAN;
#pragma unroll 1
  for (int i = 0; i < CODES && octet * CODES < L::CODES; ++i) {
    const auto place = [=](int bit) { return L::code_bit(octet * CODES + i, bit); };
    record.scatter(block, F::code(first / F::SPAN + i), F::CODE_BITS, place, flipped);
  }
  if constexpr (F::FAMILY == Family::grid) move_signs<F>(record, block, F::sign(first / OCTET), octet);
  if constexpr (F::FAMILY == Family::shifted && L::OWN_SIGNS) record.move(block, F::sign(first / OCTET), 1, octet);
}

// The header of block number `index` of the tile's row.
template <class F>
BL_INLINE void move_header(const Mover& header, u8* block, int index) {
  using L = Layout<F>;
#pragma unroll 1
  for (int group = 0; group < F::WEIGHTS / F::GROUP; ++group) {
    const int slot = index * F::WEIGHTS / F::GROUP + group;
    if constexpr (F::SCALE_BITS > 0)
      header.move(block, F::scale(group), F::SCALE_BITS, L::SCALES_AT + slot * F::SCALE_BITS);
    if constexpr (F::MIN_BITS > 0) header.move(block, F::min(group), F::MIN_BITS, L::MINS_AT + slot * F::MIN_BITS);
    if constexpr (!L::OWN_SIGNS) header.move(block, F::sign(group), 1, L::SIGNS_AT + slot);
  }
  if constexpr (F::D_BITS > 0) header.move(block, F::d(), F::D_BITS, L::D_AT + index * F::D_BITS);
  if constexpr (F::OFFSET_BITS > 0) header.move(block, F::offset(), 16, L::OFFSETS_AT + index * 16);
  for (int i = 0; i < L::SHARED_CODES; ++i) header.move(block, F::code(GROUP_WIDTH + i), 8, 8 * i);
}

// `blocks` holds `count` rows from row `first` on, counted through a stack of matrices of `rows` rows.
template <class F>
__global__ void repack(u8* tiles, u8* blocks, i64 first, i64 count, i64 rows, int k, int band_bytes, int packing) {
  using L = Layout<F>;
  wait_for_previous_kernel();
  const int steps = ceil_div(k, TILE_WIDTH), row_blocks = k / F::WEIGHTS;
  const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x, step = thread % steps;
  if (thread / steps >= count) return;
  const i64 matrix = (first + thread / steps) / rows, row = (first + thread / steps) % rows;
  u8* tile = tiles + (matrix * ceil_div<i64>(rows, TILE_ROWS) + row / TILE_ROWS) * band_bytes + step * L::BYTES;
  const int owner = row % TILE_ROWS, stored_bytes = band_bytes - step * L::BYTES;

  u8 records[PARTS][L::RECORD_BYTES] = {}, header[L::HEADER_BYTES] = {};
  const auto each_byte = [&](auto visit) {
#pragma unroll 1
    for (int part = 0; part < PARTS; ++part)
      for (int i = 0; i < L::RECORD_BYTES; ++i)
        if (const int at = L::RECORDS_AT + place_in_planes(L::RECORD_BYTES, WARP, owner * PARTS + part, i);
            at < stored_bytes)
          visit(records[part][i], tile[at]);
    for (int i = 0; i < L::HEADER_BYTES; ++i)
      visit(header[i], tile[place_in_planes(L::HEADER_BYTES, TILE_ROWS, owner, i)]);
  };
  if (!packing) each_byte([](u8& mine, u8 stored) { mine = stored; });
#pragma unroll 1
  for (int index = 0; index < L::BLOCKS && step * L::BLOCKS + index < row_blocks; ++index) {
    u8* block = blocks + (thread / steps * row_blocks + step * L::BLOCKS + index) * F::BYTES;
    for (int byte = 0; byte < F::BYTES && !packing; ++byte) block[byte] = 0;
    move_header<F>({bool(packing), header}, block, index);
#pragma unroll 1
    for (int weight = 0; weight < F::WEIGHTS; weight += OCTET) {
      const Mover record{bool(packing), records[weight / OCTET % PARTS]};
      move_octet<F>(record, block, weight, (index * F::WEIGHTS + weight) / GROUP_WIDTH);
    }
  }
  if (packing) each_byte([](u8 mine, u8& stored) { stored = mine; });
}

}  // namespace bitlane
