// Packing GGUF blocks into tiles, and back. A task owns whole tiles; the rows that pad the last one are zero.
//
// A block of each row goes into a lane, and then each move shifts the same bits of all the rows at once.
#include "cpu/mul_mat/bit_moves.h"
#include "cpu/mul_mat/operands.h"

namespace bitlane {
namespace {

// Neighbouring moves often meet in one word. Several blocks at a time hide that wait.
constexpr int BLOCKS = 4;
using Stage = Words[MOST_BLOCK_WORDS][BLOCKS];

BL_INLINE Words rotate_left(Words words, Words bits) { return words << bits | words >> (-bits & 31); }

template <bool STORE, class T>
BL_INLINE void transfer(void* staged, u8* memory) {
  STORE ? store_as(memory, load_as<T>(staged)) : store_as(staged, load_as<T>(memory));
}

// Between the first `count` lanes of a word, and items of `bytes` that lie `stride` apart in memory.
template <bool STORE>
BL_INLINE void transfer_lanes(Words& word, u8* memory, int bytes, i64 stride, int count) {
  u32* lanes = reinterpret_cast<u32*>(&word);
  for (int lane = 0; bytes == 4 && lane < count; ++lane) transfer<STORE, u32>(lanes + lane, memory + lane * stride);
  for (int lane = 0; bytes == 2 && lane < count; ++lane) transfer<STORE, u16>(lanes + lane, memory + lane * stride);
  for (int lane = 0; bytes == 1 && lane < count; ++lane) transfer<STORE, u8>(lanes + lane, memory + lane * stride);
}

// A few neighbouring blocks of one tile.
struct Blocks {
  const BitMoves& moves;
  u8 *file, *packed;
  i64 count, row_bytes;
  int rows;

  template <bool STORE>
  BL_INLINE void transfer_file(Stage& words) const {
    const int size = moves.source_bytes;
    for (int block = 0; block < count; ++block) {
      u8* first = file + block * size;
      for (int word = 0; word < size / 4; ++word)
        transfer_lanes<STORE>(words[word][block], first + 4 * word, 4, row_bytes, rows);
      transfer_lanes<STORE>(words[size / 4][block], first + size / 4 * 4, size % 4, row_bytes, rows);
    }
  }

  template <bool STORE>
  BL_INLINE void transfer_packed(Stage& words) const {
    u8* next = packed;
    for (int block = 0; block < count; ++block) {
      int word = 0;
      for (; word < moves.words; ++word, next += VECTOR_BYTES) transfer<STORE, Words>(&words[word][block], next);
      for (const int bytes : {moves.d_bytes, moves.offset_bytes}) {
        transfer_lanes<STORE>(words[word++][block], next, bytes, bytes, LANES);
        next += bytes * LANES;
      }
    }
  }

  template <bool UNPACK>
  void convert() const {
    Stage in_file, in_tile;
    __builtin_memset(in_file, 0, (moves.source_bytes / 4 + 1) * sizeof *in_file);
    __builtin_memset(in_tile, 0, (moves.words + 2) * sizeof *in_tile);
    UNPACK ? transfer_packed<false>(in_tile) : transfer_file<false>(in_file);
    for (int i = 0; i < moves.count; ++i) {
      const auto [mask, from, to, rotation] = moves.moves[i];
      const Words bits = broadcast(UNPACK ? -rotation & 31 : rotation);
      BL_UNROLLED_FOR (int block = 0; block < BLOCKS; ++block) {
        if constexpr (UNPACK) in_file[from][block] |= rotate_left(in_tile[to][block], bits) & mask;
        if constexpr (!UNPACK) in_tile[to][block] |= rotate_left(in_file[from][block] & mask, bits);
      }
    }
    UNPACK ? transfer_file<true>(in_file) : transfer_packed<true>(in_tile);
  }
};

// Widened weights are never unpacked.
template <bool UNPACK>
void convert(Task task, Weights weights, u8* file, i64 experts) {
  const BitMoves& moves = weights.codec->bit_moves();
  const i64 blocks = weights.k / moves.weights, row_bytes = blocks * moves.source_bytes, tiles = weights.tiles();
  const auto widen = weights.codec->widen;
  const i64 block_bytes = weights.codec->block_bytes * LANES;
  const i64 narrow_bytes = (4 * moves.words + moves.d_bytes + moves.offset_bytes) * LANES;
  for (i64 index = task.begin(experts * tiles); index < task.end(experts * tiles); ++index) {
    const Tiles tile = weights.tile(index % tiles, index / tiles);
    u8* rows = file + (index / tiles * weights.rows + index % tiles * LANES) * row_bytes;
    for (i64 block = 0; block < blocks; block += BLOCKS) {
      u8* packed = const_cast<u8*>(*tile.bytes) + block * block_bytes;
      u8* narrow = widen ? static_cast<u8*>(task.scratch) : packed;
      const i64 count = lesser<i64>(BLOCKS, blocks - block);
      Blocks{moves, rows + block * moves.source_bytes, narrow, count, row_bytes, *tile.rows}.convert<UNPACK>();
      for (i64 i = 0; widen && i < count; ++i) widen(packed + i * block_bytes, narrow + i * narrow_bytes, tile.tables);
    }
  }
}

}  // namespace
}  // namespace bitlane

BL_ENTRY(pack, bitlane::convert<false>)
BL_ENTRY(unpack, bitlane::convert<true>)
