// The DSP around the kernels, as a Linux program for qemu-hexagon. The build defines SHARED_BASE, SHARED_BYTES and
// VTCM_PAGE_BYTES.
#pragma once

#include <stdbool.h>

#include "hexagon/hardware.h"

// Kernels are given the first page. The second is there so that a region which crosses into it is a fault of its own.
extern uint8_t vtcm[2 * VTCM_PAGE_BYTES];

typedef struct {
  uintptr_t low, high;
} Range;

static inline Range range(const void* start, uint32_t bytes) {
  return (Range){(uintptr_t)start, (uintptr_t)start + bytes};
}
static inline bool overlap(Range a, Range b) { return a.low < b.high && b.low < a.high; }
static inline bool within(Range a, Range b) { return b.low <= a.low && a.low <= a.high && a.high <= b.high; }
static inline bool in_vtcm(Range a) { return within(a, range(vtcm, sizeof vtcm)); }

// Ends the program with a message, unless a rule of the hardware holds.
void require(bool rule, const char* fault);

// Whether a transfer that has not been waited for writes any of these bytes, or touches them at all.
bool dma_writes(Range bytes);
bool dma_touches(Range bytes);
bool dma_running(void);

// The same for gathers that have not been synced.
bool gathers_write(Range bytes);
bool gathers_touch(Range bytes);
bool gathers_running(void);

// Packets executed so far, less those of the DMA model.
uint32_t kernel_packets(void);
