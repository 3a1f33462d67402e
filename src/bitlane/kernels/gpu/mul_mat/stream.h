// How mat_vec streams weights.
//
// A block owns a run of bands, each eight whole rows. Their tiles are one run of memory, of which every warp has an
// equal share. A warp copies its tiles through a ring in shared memory. It fills EARLY places while the previous kernel
// still runs, and LATE more once it has asked for x, which would otherwise queue behind them.
#pragma once

#include "gpu/mul_mat/operands.h"
#include "gpu/mul_mat/strip.h"

namespace bitlane {

// Memory would idle from this launch's last tiles to the next one's first. So each warp fetches some of that one's
// weights to L2, from the start of its share of them. The warps take the chosen experts in turn.
struct Lookahead {
  const u8* weights;
  Routing routing;
  i64 chosen, expert_stride, share, bytes;

  struct Run {
    const u8* start;
    int bytes;

    BL_INLINE void fetch() const {
      if (lane_index() == 0 && bytes) prefetch_to_l2(start, bytes);
    }
  };

  BL_INLINE Run of_warp(u32 warp) const {
    if (!routing.ids) return {weights + warp * share, int(bytes)};  // a launch that starts late has no time to divide
    const int expert = routing.known_or_first(routing.expert(warp % u32(chosen)));
    return {weights + expert * expert_stride + warp / u32(chosen) * share, int(bytes)};
  }
};

// For a dividend under 2^20. It takes four instructions where integer division takes twenty.
BL_INLINE int quotient(int dividend, int divisor) { return (dividend + 0.5f) * fast_reciprocal(divisor); }

// A band's last tile lacks CUT bytes.
template <class F, int CUT, int WARPS, int EARLY, int LATE>
struct Stream {
  static constexpr int DEPTH = EARLY + LATE;
  static constexpr int TILE_BYTES = Layout<F>::BYTES, PLACE_BYTES = WARPS * TILE_BYTES, BYTES = DEPTH * PLACE_BYTES;
  const int steps, warp = warp_index();
  int first_row, rows;         // of the block
  int first_band, first_step;  // of this warp, within the block
  int left;                    // tiles that it has yet to use
  const Product& product;
  i64 offset;      // of this warp's first tile in a matrix
  const u8* next;  // the tile for the first place, in this turn of the ring
  int asked_step;
  u8* ring;

  // `rings` is BYTES of shared memory.
  BL_INLINE Stream(Products::Place place, int steps, u8* rings)
      : steps(steps), product(place.product), ring(rings + warp * TILE_BYTES) {
    const u32 bands = ceil_div<u32>(product.rows, TILE_ROWS);
    const u32 each = quotient(bands, place.blocks), more = bands - each * place.blocks;
    const int bands_before = each * place.block + lesser(place.block, more), my_bands = each + (place.block < more);
    first_row = bands_before * TILE_ROWS, rows = lesser<int>(my_bands * TILE_ROWS, product.rows - first_row);
    const int share = ceil_div<u32>(my_bands * steps, WARPS);
    left = lesser(share, my_bands * steps - warp * share);
    first_band = shuffle(quotient(warp * share, steps), 0), first_step = warp * share - first_band * steps;
    offset = u64(u32(bands_before)) * u32(product.row_stride) + u32(warp * share * TILE_BYTES - first_band * CUT);
  }

  BL_INLINE void start(int expert) {
    next = product.weights + expert * product.expert_stride + offset, asked_step = first_step;
#pragma unroll
    for (int place = 0; place < EARLY; ++place) ask(place, place < left);
  }

  BL_INLINE void top_up() {
#pragma unroll
    for (int place = EARLY; place < DEPTH; ++place) ask(place, place < left);
    next += DEPTH * TILE_BYTES;
  }

  // Calls use(strip, step) for each tile, start(band) before the first of each band, and flush(band) after its last.
  template <class Start, class Use, class Flush>
  BL_INLINE void run(int row, int part, Start start, Use use, Flush flush) {
    int band = first_band, step = first_step, last = lesser(steps, step + left);
    if (left <= 0) return;
    start(band);
#pragma unroll 1
    for (;; next += DEPTH * TILE_BYTES) {
#pragma unroll
      for (int place = 0; place < DEPTH; ++place) {
        wait_for_copies<DEPTH - 1>();
        sync_warp();
        Strip<F> strip;
        strip.load(ring + place * PLACE_BYTES, row, part);
        sync_warp();
        ask(place, --left >= DEPTH);
        use(strip, step);
        if (++step < last) continue;
        flush(band);
        if (!left) return;
        start(++band);
        step = 0, last = lesser(steps, left);
      }
    }
  }

 private:
  BL_INLINE void ask(int place, bool exists) {
    copy_tile<F>(ring + place * PLACE_BYTES, next + place * TILE_BYTES, exists);
    commit_copies();
    if (CUT && ++asked_step == steps) asked_step = 0, next -= CUT;
  }
};

}  // namespace bitlane
