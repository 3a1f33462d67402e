// Copies runs that are dense on both sides. Axis 0 counts a run's bytes, and a task owns an even share of the bytes of
// every move, so one long run is shared out as well as many short ones.
#include "cpu/copies/move.h"
#include "cpu/copies/runs.h"

namespace bitlane {

void row_copy(Task task, List<Move> moves, bool streams) {
  for (const Move& move : moves) {
    if (streams) {
      for_each_stretch(task, move, [](auto... run) { copy_streaming(run...); });
    } else {
      for_each_stretch(task, move, [](auto... run) { copy_cached(run...); });
    }
  }
  if (streams) finish_streaming();
}

}  // namespace bitlane

BL_ENTRY(row_copy, bitlane::row_copy)
