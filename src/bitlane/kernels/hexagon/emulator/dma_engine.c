// A model of the DMA engine, whose instructions QEMU lacks. It walks the real descriptors, and moves the bytes only at
// the wait, so a kernel that does not wait sees stale ones.
#include "hexagon/emulator/machine.h"

static Descriptor* running;
static uint32_t model_packets;

// QEMU counts packets in control register 20, which the assembler has no name for.
static uint32_t packets(void) {
  register uint32_t count __asm__("r0");
  __asm__ volatile(".word 0x6a14c000" : "=r"(count)::"memory");  // r0 = c20
  return count;
}

uint32_t kernel_packets(void) { return packets() - model_packets; }

static uint32_t width_of(const Descriptor* d) { return d->is_2d ? d->width : d->length; }
static uint32_t rows_of(const Descriptor* d) { return d->is_2d ? d->rows : 1; }
static Range source(const Descriptor* d) { return range(d->from, (rows_of(d) - 1) * d->from_stride + width_of(d)); }
static Range destination(const Descriptor* d) { return range(d->to, (rows_of(d) - 1) * d->to_stride + width_of(d)); }

static bool mapped(Range bytes) { return in_vtcm(bytes) || within(bytes, range((void*)SHARED_BASE, SHARED_BYTES)); }

static void check(const Descriptor* d) {
  require((uintptr_t)d % 16 == 0, "a DMA descriptor is not aligned to 16 bytes");
  require(!d->done, "a DMA descriptor is already marked as done");
  require(d->is_2d <= 1 && !d->compression && !(d->is_2d && (d->reserved || d->width_offsets)),
          "a DMA descriptor asks for a mode that is not modelled");
  require(width_of(d) && rows_of(d), "a DMA descriptor is empty");
  require(mapped(source(d)) && mapped(destination(d)), "a DMA transfer leaves shared memory and VTCM");
  require(!gathers_write(source(d)) && !gathers_touch(destination(d)), "a DMA transfer starts before a gather's sync");
}

void dma_start(Descriptor* chain) {
  const uint32_t before = packets();
  require(!running, "a DMA transfer starts before the wait for the last");
  for (const Descriptor* d = running = chain; d; d = d->next) check(d);
  model_packets += packets() - before;
}

void dma_wait(void) {
  const uint32_t before = packets();
  for (Descriptor* d = running; d; d = d->next) {
    for (uint32_t row = 0; row < rows_of(d); ++row)
      __builtin_memcpy(d->to + row * d->to_stride, d->from + row * d->from_stride, width_of(d));
    d->done = 1;
  }
  running = 0;
  model_packets += packets() - before;
}

static bool any_overlaps(Range side(const Descriptor*), Range bytes) {
  for (const Descriptor* d = running; d; d = d->next)
    if (overlap(side(d), bytes)) return true;
  return false;
}

bool dma_writes(Range bytes) { return any_overlaps(destination, bytes); }
bool dma_touches(Range bytes) { return dma_writes(bytes) || any_overlaps(source, bytes); }
bool dma_running(void) { return running; }
