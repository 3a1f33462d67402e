// What the kernels that read weights know of a type: a table of its inner loops. Every type is handled alike.
//
// Weights come in tiles of LANES rows, one row to a lane, so that a tile times a token is one vector and no sum ever
// crosses lanes. Along k everything moves in runs of 32 values. A token's run is encoded as one record, and the
// records of `width` tokens lie side by side: [token / width][run][token % width]. For the GEMM that holds
// within each slab of k, and the slabs follow one another.
#pragma once

#include "cpu/hints.h"
#include "cpu/layers/views.h"

namespace bitlane {

constexpr int RUN = 32, SUPER_BLOCK = 256;

// The GEMM expands a panel, PANEL_TILES tiles by one slab of k, to stay in L1 while the tokens pass by.
constexpr int PANEL_TILES = 2, BAND_PANELS = 8;
constexpr int PANEL_BYTES = 24 << 10;  // at most, to suit an L1 of 32 KB

// One stream does not keep enough cache misses in flight, so up to STREAMS tiles from far apart are read side by side.
// They are prefetched only as far as L2, which on most processors can have more misses in flight than L1.
constexpr int STREAMS = 4, STREAM_AHEAD = 32 * VECTOR_BYTES;

// A few tiles of one matrix. The places after `count` repeat the last, so a kernel may take more than there are.
struct Tiles {
  const struct Codec* codec;
  const u8* tables;  // the type's levels and codebook, if it has any
  i64 row_bytes, k;
  bool has_deep_l1;
  int count = 0;
  const u8* bytes[STREAMS];
  int rows[STREAMS];
};

// sums[token][tile] += a panel times that token; or =, if `fresh`.
struct PanelPass {
  Floats* sums;  // with room for a whole gemm_width
  const void* panel;
  const u8* records;
  const u8* upcoming;  // 1 / BAND_PANELS as many bytes are prefetched from here as are read from `records`
  i64 columns, tokens;
  bool fresh;
};

struct BitMoves;

// Python reads the numbers, and compares `encode` to see which types can share their records.
struct Codec {
  i64 lanes;
  i64 block_bytes;  // of one row's block once it is packed
  i64 record_bytes;
  i64 gemm_width;  // the most tokens in a PanelPass
  i64 slab;        // of k, in a panel
  i64 streams;     // tiles that `multiply_tiles` takes

  // One token's records, from floats that are padded with zeros to whole runs.
  void (*encode)(u8* records, const float* x, i64 runs, i64 width, bool share_scales);
  // The first has the bits of `multiply_tiles`, for a block format. The second is for records that share scales, and
  // is null where `encode` never shares them.
  void (*multiply_panel)(const PanelPass&);
  void (*multiply_shared_panel)(const PanelPass&);
  // sums[token * STREAMS + tile] = that tile times that token. The records' width is `tokens`.
  void (*multiply_tiles)(Floats* sums, const Tiles& tiles, const u8* records, i64 tokens);
  // Makes a panel of `count` columns, from `first` on.
  void (*expand)(void* panel, const Tiles& tiles, i64 first, i64 count);
  // Prefetches one `part` of what such an `expand` will read.
  void (*fetch)(const Tiles& tiles, i64 first, i64 count, const Task& part);

  // Block formats only: the exact weights of a panel's [run][tile] number `index`, and where the bits of a block go.
  void (*run_columns)(Floats* columns, const void* panel, i64 index);
  const BitMoves& (*bit_moves)();
  // A widened format only: makes a tile's block out of the one that `bit_moves` gives.
  void (*widen)(u8* to, const u8* from, const u8* tables);
};

#define BL_CODEC(name, ...) BL_EXPORT constinit const bitlane::Codec bl_codec_##name = __VA_ARGS__;

}  // namespace bitlane
