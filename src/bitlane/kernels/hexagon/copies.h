// Concat and copy for a Hexagon DSP with HVX and user DMA (v68 to v73). The library is freestanding and keeps no state.
//
// backends/hexagon/copies.py fills in these structs, whose fields are all 32 bits wide. A function returns when its
// bytes have landed. The calling thread must hold HVX in 128-byte mode, and its DMA engine must be idle.
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { BL_MOST_AXES = 8, BL_MOST_COLUMNS = 16 };

typedef struct {
  uint32_t size;
  int32_t to_stride, from_stride;  // in bytes
} BlAxis;

typedef struct {
  uint8_t* to;
  const uint8_t* from;
  BlAxis axes[BL_MOST_AXES];  // innermost first, padded with axes of one
} BlMove;

// The innermost axis counts bytes, and is dense on both sides.
void bl_dma_copy(const BlMove* move);

// The axes count words of 1, 2, 4 or 8 bytes, which are aligned on both sides.
void bl_general_copy(const BlMove* move, uint32_t word_bytes);

typedef enum { BL_F32, BL_F16, BL_BF16, BL_I32 } BlType;

// The axes count elements, which are aligned.
void bl_convert(const BlMove* move, BlType to, BlType from);

// Neighbouring source columns, which one DMA descriptor brings in.
typedef struct {
  const uint8_t* from;
  int32_t plane_stride;
  uint32_t stride, width;  // in bytes: from row to row, and how much of a row is wanted
  uint32_t start, pitch;   // in an input buffer. With a pitch equal to the stride, the gaps come along.
} BlSpan;

// Where a column's words lie in an input buffer.
typedef struct {
  uint32_t start, pitch;
} BlColumn;

typedef struct {
  uint8_t* to;  // (planes, rows, width) words, each plane dense
  int32_t plane_stride;
  uint32_t planes, rows, width;
  uint32_t chunk_rows;   // a multiple of 32
  uint32_t input_bytes;  // of a chunk; a multiple of 128
  uint32_t span_count;
  BlSpan spans[BL_MOST_COLUMNS];
  BlColumn columns[BL_MOST_COLUMNS];
} BlShortRows;

// `vtcm` is aligned to 128 bytes, and has 2 * (input_bytes + chunk_rows * width * 4) of them within one page.
void bl_short_rows(const BlShortRows* rows, uint8_t* vtcm);

#ifdef __cplusplus
}
#endif
