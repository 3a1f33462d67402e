// Building a chain of DMA descriptors. It must stay untouched from its start until the wait.
#pragma once

#include "hexagon/hardware.h"

enum { CHAIN_CAPACITY = 32 };

typedef struct {
  Descriptor descriptors[CHAIN_CAPACITY];
  uint32_t count;
} Chain;

// Leaves the chain empty for its next use.
static inline void chain_start(Chain* chain) {
  if (chain->count) dma_start(chain->descriptors);
  chain->count = 0;
}

// A full chain is run first. Transfers do not bypass the cache, so that they agree with the DSP's loads and stores.
static inline Descriptor* chain_append(Chain* chain, uint8_t* to, const uint8_t* from) {
  if (chain->count == CHAIN_CAPACITY) {
    chain_start(chain);
    dma_wait();
  }
  Descriptor* last = &chain->descriptors[chain->count];
  *last = (Descriptor){.from = from, .to = to};
  if (chain->count++) last[-1].next = last;
  return last;
}

static inline uint32_t lesser(uint32_t a, uint32_t b) { return a < b ? a : b; }

static inline void chain_bytes(Chain* chain, uint8_t* to, const uint8_t* from, uint32_t bytes) {
  enum { PIECE = MOST_1D_BYTES & -VECTOR_BYTES };  // so that later pieces are as well aligned as the first
  for (uint32_t at = 0; at < bytes; at += PIECE)
    chain_append(chain, to + at, from + at)->length = lesser(bytes - at, PIECE);
}

// Rows whose strides do not suit a 2D descriptor get a 1D descriptor each.
static inline void chain_rows(Chain* chain, uint8_t* to, const uint8_t* from, uint32_t width, uint32_t rows,
                              int32_t to_stride, int32_t from_stride) {
  // As unsigned numbers, negative strides are too large.
  const uint32_t to_step = to_stride, from_step = from_stride;
  const int fits = width <= lesser(to_step, from_step) && (to_step | from_step) <= MOST_2D_FIELD;
  for (uint32_t taken; rows; rows -= taken, to += taken * to_step, from += taken * from_step) {
    taken = fits ? lesser(rows, MOST_2D_FIELD) : 1;
    if (taken == 1) {
      chain_bytes(chain, to, from, width);
    } else {
      Descriptor* box = chain_append(chain, to, from);
      box->is_2d = 1;
      box->width = width, box->rows = taken;
      box->to_stride = to_step, box->from_stride = from_step;
    }
  }
}
