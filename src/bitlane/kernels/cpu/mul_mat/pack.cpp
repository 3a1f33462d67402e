// Packing GGUF blocks into tiles, and back. A task owns whole tiles; the rows that pad the last one are zero.
//
// A block of each row goes into a lane, and then each move shifts the same bits of all the rows at once.
#include "cpu/mul_mat/bit_moves.h"
#include "cpu/mul_mat/operands.h"

namespace bitlane {
namespace {

BL_INLINE Words rotate_left(Words words, int bits) { return words << bits | words >> (-bits & 31); }

// Copies from `packed` to `file` if UNPACK, else the other way.
template <bool UNPACK>
BL_INLINE void transfer(void* packed, void* file, int bytes) {
  void *to = UNPACK ? file : packed, *from = UNPACK ? packed : file;
  if (bytes == 4) store_as(to, load_as<u32>(from));
  if (bytes == 2) store_as(to, load_as<u16>(from));
  if (bytes == 1) store_as(to, load_as<u8>(from));
}

template <bool UNPACK>
void convert_block(const BitMoves& moves, u8* packed, u8* file, i64 rows, i64 row_bytes) {
  u32 file_words[MOST_BLOCK_WORDS][LANES], narrow[2][LANES] = {};
  Words words[MOST_BLOCK_WORDS];
  const int whole = moves.source_bytes / 4;
  const auto transfer_rows = [&] {
    for (i64 row = 0; row < rows; ++row)
      for (int word = 0; word < whole; ++word)
        transfer<UNPACK>(&file_words[word][row], file + row * row_bytes + 4 * word, 4);
    for (i64 row = 0; row < rows; ++row)
      transfer<UNPACK>(&file_words[whole][row], file + row * row_bytes + 4 * whole, moves.source_bytes % 4);
  };
  const auto transfer_narrow = [&] {
    u8 *d = packed + moves.words * VECTOR_BYTES, *offset = d + moves.d_bytes * LANES;
    for (int lane = 0; lane < LANES; ++lane)
      transfer<UNPACK>(d + lane * moves.d_bytes, &narrow[0][lane], moves.d_bytes);
    for (int lane = 0; lane < LANES; ++lane) transfer<UNPACK>(offset + 2 * lane, &narrow[1][lane], moves.offset_bytes);
  };

  for (int word = 0; word <= whole; ++word) store_as(file_words[word], Words{});
  for (int word = 0; word < moves.words; ++word)
    words[word] = UNPACK ? load_as<Words>(packed + word * VECTOR_BYTES) : Words{};
  if constexpr (UNPACK)
    transfer_narrow();
  else
    transfer_rows();
  __builtin_memcpy(words + moves.words, narrow, sizeof narrow);
  for (int i = 0; i < moves.count; ++i) {
    const auto [mask, from, to, rotation] = moves.moves[i];
    const Words in_file = load_as<Words>(file_words[from]);
    if constexpr (UNPACK) store_as(file_words[from], in_file | (rotate_left(words[to], -rotation & 31) & mask));
    if constexpr (!UNPACK) words[to] |= rotate_left(in_file & mask, rotation);
  }
  if constexpr (UNPACK) return transfer_rows();
  for (int word = 0; word < moves.words; ++word) store_as(packed + word * VECTOR_BYTES, words[word]);
  __builtin_memcpy(narrow, words + moves.words, sizeof narrow);
  transfer_narrow();
}

template <bool UNPACK>
void convert(Task task, Weights weights, u8* file, i64 experts) {
  const BitMoves& moves = weights.codec->bit_moves();
  const i64 blocks = weights.k / moves.weights, row_bytes = blocks * moves.source_bytes, tiles = weights.tiles();
  for (i64 index = task.begin(experts * tiles); index < task.end(experts * tiles); ++index) {
    const Tile tile = weights.tile(index % tiles, index / tiles);
    u8* rows = file + (index / tiles * weights.rows + index % tiles * LANES) * row_bytes;
    for (i64 block = 0; block < blocks; ++block) {
      u8* packed = const_cast<u8*>(tile.bytes) + block * weights.codec->block_bytes * LANES;
      convert_block<UNPACK>(moves, packed, rows + block * moves.source_bytes, tile.rows, row_bytes);
    }
  }
}

}  // namespace
}  // namespace bitlane

BL_ENTRY(pack, bitlane::convert<false>)
BL_ENTRY(unpack, bitlane::convert<true>)
