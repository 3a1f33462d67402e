// Copies runs that are dense on both sides. Axis 0 counts a run's bytes, and a task owns an even share of the bytes of
// every move, so one long run is shared out as well as many short ones.
#include "cpu/copies/runs.h"

namespace bitlane {

BL_INLINE void cached(u8* to, const u8* from, i64 bytes, i64, i64) { copy_cached(to, from, bytes); }
BL_INLINE void streaming(u8* to, const u8* from, i64 bytes, i64, i64) { copy_streaming(to, from, bytes); }

void row_copy(Task task, List<Move> moves, bool streams) {
  if (!streams) return copy_shares<cached>(task, moves);
  copy_shares<streaming>(task, moves);
  finish_streaming();
}

}  // namespace bitlane

BL_ENTRY(row_copy, bitlane::row_copy)
