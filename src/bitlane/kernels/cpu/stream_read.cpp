// Reads memory as fast as it comes, to measure the machine's bandwidth. A task owns a run of whole pages.
#include "cpu/vector.h"

namespace bitlane {

// One stream does not keep enough cache misses in flight.
constexpr int STREAMS = 4, LINE = 64, PAGE = 4096;

void stream_read(Task task, u32* checksums, const u8* bytes, i64 size) {
  const i64 begin = task.begin(size / PAGE) * PAGE, length = (task.end(size / PAGE) * PAGE - begin) / STREAMS;
  Words sum{};
  for (i64 at = begin; at < begin + length; at += LINE)
    for (int stream = 0; stream < STREAMS; ++stream)
      for (int part = 0; part < LINE; part += VECTOR_BYTES) sum += load_as<Words>(bytes + stream * length + at + part);
  checksums[task.index] = 0;
  for (int lane = 0; lane < LANES; ++lane) checksums[task.index] += sum[lane];
}

}  // namespace bitlane

BL_ENTRY(stream_read, bitlane::stream_read)
