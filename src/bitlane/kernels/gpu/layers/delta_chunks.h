// The delta rule a chunk of tokens at a time, on tensor cores (Yang, Kautz and Hatamizadeh, 2024).
//
// With S the state before a chunk, its tokens as the rows of Q, K and V, and g[i] the decay from its start to token i:
//
//   U = solve (V - diag(g) K S)                        what each token writes
//   out = diag(g) Q S + mix U
//   S <- g[last] S + K' diag(g[last] / g) U
//
// Neither `solve` nor `mix` depends on S, so delta_prepare.cu makes them for all chunks at once. Then delta_scan.cu
// walks each span's chunks. They pass each other these records, which are copied to shared memory as they are.
#pragma once

#include "gpu/layers/delta_rule.h"
#include "gpu/layers/tiles.h"

namespace bitlane {

constexpr int CHUNK = WARP, CHUNK_TILES = CHUNK / TILE;
static_assert(PAGE % CHUNK == 0, "a checkpoint must end a chunk");

// One for each chunk and key head: K, and Q below it. Rows are of length one, or zero past the last token.
template <int SIZE>
using KeyChunk = Matrix<2 * CHUNK, SIZE>;

// One for each chunk and value head.
struct HeadChunk {
  static constexpr int SOLVE = 0, MIX = CHUNK;  // the first columns of the two, which are lower triangular
  Matrix<CHUNK, 2 * CHUNK> triangles;
  float decay_from_start[CHUNK], decay_to_end[CHUNK];
};

}  // namespace bitlane
