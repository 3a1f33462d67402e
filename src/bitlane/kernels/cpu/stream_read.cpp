// Reads memory as fast as it comes, to measure the machine's bandwidth. A task owns a run of whole pages.
#include "cpu/hints.h"

namespace bitlane {

constexpr int PAGE = 4096;

// Processors differ in how many streams keep the most misses in flight, and in whether a prefetch `ahead` adds to them.
void stream_read(Task task, u32* checksums, const u8* bytes, i64 size, i64 streams, i64 ahead) {
  const i64 begin = task.begin(size / PAGE) * PAGE, length = (task.end(size / PAGE) * PAGE - begin) / streams;
  Words sum{};
  for (i64 at = begin; at < begin + length; at += 2 * LINE_BYTES)
    for (i64 stream = 0; stream < streams; ++stream) {
      const u8* lines = bytes + stream * length + at;
      if (ahead) prefetch<L2, 2 * LINE_BYTES>(lines + ahead);
      BL_UNROLLED_FOR (int part = 0; part < 2 * LINE_BYTES; part += VECTOR_BYTES) sum += load_as<Words>(lines + part);
    }
  checksums[task.index] = 0;
  for (int lane = 0; lane < LANES; ++lane) checksums[task.index] += sum[lane];
}

}  // namespace bitlane

BL_ENTRY(stream_read, bitlane::stream_read)
