// The DMA engine and HVX's gather. Every instruction that the emulator models or checks is here.
#pragma once

#include <hexagon_types.h>
#include <hvx_hexagon_protos.h>
#include <stdint.h>

#if __HVX_ARCH__ < 68 || __HVX_ARCH__ > 73 || __HVX_LENGTH__ != 128
#error "user DMA came with v68, and v75 changed its 2D descriptor; vectors must have 128 bytes"
#endif

enum { VECTOR_BYTES = 128, VECTOR_WORDS = 32 };

// A 1D descriptor ends before `reserved`.
typedef struct __attribute__((aligned(16))) Descriptor {
  struct Descriptor* next;
  uint32_t length : 24, is_2d : 2, compression : 2, cache_bypass : 2, ordered : 1, done : 1;
  const uint8_t* from;
  uint8_t* to;
  uint32_t reserved;
  uint16_t width, rows;
  uint16_t from_stride, to_stride;
  uint32_t width_offsets;
} Descriptor;
_Static_assert(sizeof(Descriptor) == 32, "the engine reads eight words");

enum { MOST_1D_BYTES = (1 << 24) - 1, MOST_2D_FIELD = (1 << 16) - 1 };

#ifdef BL_MODEL_DMA
void dma_start(Descriptor* chain);
void dma_wait(void);
#else
// The engine must be idle. The release makes the descriptors visible to it.
static inline void dma_start(Descriptor* chain) {
  __asm__ volatile("release(%0):at\ndmstart(%0)" ::"r"(chain) : "memory");
}

static inline void dma_wait(void) {
  uint32_t status;
  __asm__ volatile("%0 = dmwait" : "=r"(status)::"memory");
}
#endif

// Word i of `to` becomes the word at region + offsets[i], some time before the next gather_sync. The instruction takes
// the region's last offset, and drops the words beyond it.
static inline void hvx_gather(HVX_Vector* to, const uint8_t* region, uint32_t last_offset, HVX_Vector offsets) {
  Q6_vgather_ARMVw(to, (uintptr_t)region, last_offset, offsets);
}

// A load from the released address in VTCM stalls until all earlier gathers are done.
static inline void hvx_gather_sync(HVX_Vector* vtcm) {
  __asm__ volatile("vmem(%0 + #0):scatter_release" ::"r"(vtcm) : "memory");
  (void)*(volatile HVX_Vector*)vtcm;
}

void checked_gather(HVX_Vector* to, const uint8_t* region, uint32_t last_offset, HVX_Vector offsets);
void checked_gather_sync(HVX_Vector* vtcm);

#ifdef BL_CHECK_GATHERS
#define gather checked_gather
#define gather_sync checked_gather_sync
#else
#define gather hvx_gather
#define gather_sync hvx_gather_sync
#endif
