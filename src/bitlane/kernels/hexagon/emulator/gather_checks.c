// The rules of vgather that QEMU does not enforce. The real instruction still does the work, but its result is held
// back until the sync, so a kernel that does not sync sees stale bytes.
#include "hexagon/emulator/machine.h"

enum { MOST_PENDING = sizeof vtcm / VECTOR_BYTES };

static struct {
  HVX_Vector* to;
  Range region;
} pending[MOST_PENDING];
static HVX_Vector results[MOST_PENDING];
static uint32_t pending_count;

void checked_gather(HVX_Vector* to, const uint8_t* start, uint32_t last_offset, HVX_Vector offsets) {
  const Range region = range(start, last_offset + 1), destination = range(to, VECTOR_BYTES);
  require(in_vtcm(region), "a gather reads outside VTCM");
  require(in_vtcm(destination), "a gather writes outside VTCM");
  require(region.low / VTCM_PAGE_BYTES == (region.high - 1) / VTCM_PAGE_BYTES, "a gather's region crosses a page");
  require(destination.low % VECTOR_BYTES == 0, "a gather's destination is not aligned, and would lose its low bits");
  require((region.low | region.high) % sizeof(uint32_t) == 0, "a gather's region is not whole words");
  const union {
    HVX_Vector vector;
    uint32_t words[VECTOR_WORDS];
  } lanes = {offsets};
  for (int lane = 0; lane < VECTOR_WORDS; ++lane)
    require(lanes.words[lane] <= last_offset && lanes.words[lane] % sizeof(uint32_t) == 0,
            "a gather's offset is not that of a word of its region");
  require(!dma_writes(region) && !dma_touches(destination), "a gather starts before a DMA wait");
  require(pending_count < MOST_PENDING, "gathers overwrite each other before their sync");

  pending[pending_count].to = to;
  pending[pending_count].region = region;
  hvx_gather(&results[pending_count++], start, last_offset, offsets);
}

void checked_gather_sync(HVX_Vector* at) {
  require(in_vtcm(range(at, VECTOR_BYTES)), "a gather's sync is outside VTCM");
  hvx_gather_sync(at);
  for (uint32_t index = 0; index < pending_count; ++index) *pending[index].to = results[index];
  pending_count = 0;
}

bool gathers_write(Range bytes) {
  for (uint32_t index = 0; index < pending_count; ++index)
    if (overlap(range(pending[index].to, VECTOR_BYTES), bytes)) return true;
  return false;
}

bool gathers_touch(Range bytes) {
  for (uint32_t index = 0; index < pending_count; ++index)
    if (overlap(pending[index].region, bytes)) return true;
  return gathers_write(bytes);
}

bool gathers_running(void) { return pending_count; }
