// The second half of the chunked delta rule; see delta_chunks.h.
//
// A warp owns 16 columns of one head's state, in float32 registers from a span's first chunk to its last. It works on
// the transpose of every equation, so that each product's result is the left factor of the next, and never needs
// another warp. Warps share a block only for the chunks, which stream through STAGES buffers.
#include "gpu/layers/delta_chunks.h"

namespace bitlane {

template <int SIZE, int COLUMNS>
struct alignas(MATRIX_ALIGNMENT) Stage {
  KeyChunk<SIZE> keys;
  HeadChunk head;
  float v[CHUNK][COLUMNS + 4];  // padded against bank conflicts
};

template <int THREADS, class Record>
BL_INLINE void copy_record(Record& to, const Record& from) {
  constexpr int BYTES = sizeof(Record), STEP = THREADS * 16;
#pragma unroll
  for (int first = 0; first < BYTES; first += STEP)
    if (const int offset = first + threadIdx.x * 16; first + STEP <= BYTES || offset < BYTES)
      copy_async(reinterpret_cast<char*>(&to) + offset, reinterpret_cast<const char*>(&from) + offset);
}

// sums += left times the transpose of the triangle that starts at `column`.
BL_INLINE void multiply_triangular(Sums* sums, const Sums* left, const HeadChunk& head, int column) {
#pragma unroll
  for (int inner = 0; inner < CHUNK_TILES; ++inner) {
    const Factor factor = left[inner].rounded();
#pragma unroll
    for (int tile = inner; tile < CHUNK_TILES; ++tile)
      multiply_tile<TRANSPOSED>(sums[tile], factor, head.triangles, tile * TILE, column + inner * TILE);
  }
}

// Calls `visit(tile, i, column)` for the sums in the upper half of a row of tiles. The one below each is i + 2.
template <int TILES, class Visit>
BL_INLINE void for_upper_sums(Visit visit) {
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile)
#pragma unroll
    for (int i = 0; i < Sums::OWNED; ++i)
      if (Sums::half_of(i) == 0) visit(tile, i, tile * TILE + Sums::column_of(i));
}

template <int SIZE, int WARPS, int STAGES>
__global__ void __launch_bounds__((WARPS * WARP), 1)
    delta_scan(Heads<float> out, DeltaStates<SIZE> states, Heads<const float> v, const KeyChunk<SIZE>* key_chunks,
               const HeadChunk* head_chunks, Batch batch, int all_chunks, int key_heads) {
  constexpr int THREADS = WARPS * WARP, COLUMNS = WARPS * TILE, KEY_TILES = SIZE / TILE;
  auto* const stages = dynamic_shared<Stage<SIZE, COLUMNS>>();
  const Span span = batch.span(blockIdx.z);
  const int head = blockIdx.y, tokens = span.length, chunks = ceil_div(tokens, CHUNK),
            first_column = blockIdx.x * COLUMNS;
  // A lane's two rows of each tile stand for neighbouring columns, so that they move to and from memory together.
  const int own = threadIdx.x / WARP * TILE + lane_index() / 4 * 2, column = first_column + own;
  const Rows<float> own_out = {out[span.first][head] + column, out.outer_stride};
  const int first_chunk = batch.pieces_before(blockIdx.z, CHUNK);
  key_chunks += head % key_heads * all_chunks + first_chunk, head_chunks += head * all_chunks + first_chunk;
  v.data = v[span.first].data;
  wait_for_previous_kernel();
  if (!tokens) return;

  const auto fetch = [&](int chunk) {
    if (chunk < chunks) {
      auto& stage = stages[u32(chunk) % STAGES];
      copy_record<THREADS>(stage.keys, key_chunks[chunk]);
      copy_record<THREADS>(stage.head, head_chunks[chunk]);
      constexpr int ROW_THREADS = COLUMNS / 4;
#pragma unroll
      for (int first = 0; first < CHUNK; first += THREADS / ROW_THREADS) {
        const int row = first + threadIdx.x / ROW_THREADS, offset = threadIdx.x % ROW_THREADS * 4;
        copy_async(&stage.v[row][offset], v[lesser(chunk * CHUNK + row, tokens - 1)][head] + first_column + offset);
      }
    }
    commit_copies();
  };
#pragma unroll 1
  for (int chunk = 0; chunk < STAGES - 1; ++chunk) fetch(chunk);

  Sums state[KEY_TILES];
  for_upper_sums<KEY_TILES>([&](int tile, int i, int key) {
    const auto pair = load<2>(states.of(span.source, head) + column + key * SIZE);
    state[tile][i] = pair[0], state[tile][i + 2] = pair[1];
  });
  const auto save = [&](int slot) {
    float* const stored = states.of(slot, head) + column;
    for_upper_sums<KEY_TILES>(
        [&](int tile, int i, int key) { store<2>(stored + key * SIZE, {state[tile][i], state[tile][i + 2]}); });
  };

  for (int chunk = 0; chunk < chunks; ++chunk) {
    const int checkpoint = batch.checkpoint(span.first + lesser((chunk + 1) * CHUNK, tokens) - 1);
    wait_for_copies<STAGES - 2>();
    publish_to_warpgroups();
    __syncthreads();
    const auto& stage = stages[u32(chunk) % STAGES];

    Sums readings[2 * CHUNK_TILES] = {}, writes[CHUNK_TILES] = {};
    Sums *const errors = readings, *const results = readings + CHUNK_TILES;
    multiply<TRANSPOSED, WARPS>(readings, rounded(state), stage.keys, [&] { fetch(chunk + STAGES - 1); });
    for_upper_sums<CHUNK_TILES>([&](int tile, int i, int token) {
      const float decay = stage.head.decay_from_start[token];
      const auto values = load<2>(&stage.v[token][own]);
      errors[tile][i] = values[0] - decay * errors[tile][i], results[tile][i] *= decay;
      errors[tile][i + 2] = values[1] - decay * errors[tile][i + 2], results[tile][i + 2] *= decay;
    });
    multiply_triangular(writes, errors, stage.head, HeadChunk::SOLVE);
    multiply_triangular(results, writes, stage.head, HeadChunk::MIX);

    for_each_sum(writes, [&](float& write, int, int token) { write *= stage.head.decay_to_end[token]; });
    const float chunk_decay = stage.head.decay_from_start[CHUNK - 1];
    for_each_sum(state, [&](float& value, int, int) { value *= chunk_decay; });
    multiply<AS_IT_IS, WARPS>(state, rounded(writes), stage.keys, [&] {
      const float scale = fast_rsqrt(SIZE);
      const auto write = [&](int tile, int i, int token) {
        store<2>(own_out[chunk * CHUNK + token], {results[tile][i] * scale, results[tile][i + 2] * scale});
      };
      if ((chunk + 1) * CHUNK <= tokens) return for_upper_sums<CHUNK_TILES>(write);
      for_upper_sums<CHUNK_TILES>([&](int tile, int i, int token) {
        if (chunk * CHUNK + token < tokens) write(tile, i, token);
      });
    });
    if (checkpoint) save(checkpoint);
  }
  save(span.target);
}

}  // namespace bitlane
