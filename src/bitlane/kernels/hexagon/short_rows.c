// Rows of at most 16 words, through VTCM: DMA brings the source spans in, vgather places every word, and DMA writes the
// dense rows out.
//
// VTCM holds two input buffers, then two output buffers. While a chunk of rows is gathered, the engine fetches the next
// chunk and writes out the one before.
//
// The gather offsets repeat: after width / gcd(width, 32) vectors, a lane is in the same column again, a fixed number
// of rows further on. So a period's offsets are built once, and a vector add takes each to the next period.
#include "hexagon/chain.h"
#include "hexagon/copies.h"

typedef union {
  HVX_Vector vectors[BL_MOST_COLUMNS];
  uint32_t words[BL_MOST_COLUMNS * VECTOR_WORDS];
} Table;

typedef struct {
  uint32_t vectors, rows_log2;
  Table offsets, advances;
} Period;

static void build_period(Period* period, const BlShortRows* job) {
  const uint32_t twos = __builtin_ctz(job->width);  // the gcd is a power of two
  period->vectors = job->width >> twos;
  period->rows_log2 = __builtin_ctz(VECTOR_WORDS) - twos;
  for (uint32_t at = 0; at < job->width; ++at) {
    const BlColumn column = job->columns[at];
    for (uint32_t row = 0; row < 1u << period->rows_log2; ++row) {
      period->offsets.words[row * job->width + at] = column.start + row * column.pitch;
      period->advances.words[row * job->width + at] = column.pitch << period->rows_log2;
    }
  }
}

// The buffers hold whole periods, so the last one may run past `rows`.
static void gather_rows(HVX_Vector* output, const uint8_t* input, uint32_t input_bytes, uint32_t rows,
                        const Period* period) {
  const uint32_t vectors = period->vectors, periods = ((rows - 1) >> period->rows_log2) + 1;
  for (uint32_t phase = 0; phase < vectors; ++phase) {
    HVX_Vector offsets = period->offsets.vectors[phase], *to = output + phase;
    const HVX_Vector advance = period->advances.vectors[phase];
    for (uint32_t left = periods; left; --left, to += vectors) {
      gather(to, input, input_bytes - 1, offsets);
      offsets = Q6_Vw_vadd_VwVw(offsets, advance);
    }
  }
  gather_sync(output);
}

// A run of rows in one plane, and the side of VTCM that it uses. Past the last chunk, `rows` is zero.
typedef struct {
  uint32_t plane, first_row, rows, side;
} Chunk;

static Chunk chunk_after(Chunk chunk, const BlShortRows* job) {
  chunk.first_row += chunk.rows;
  if (chunk.first_row == job->rows) chunk.first_row = 0, ++chunk.plane;
  chunk.rows = chunk.plane < job->planes ? lesser(job->chunk_rows, job->rows - chunk.first_row) : 0;
  chunk.side ^= 1;
  return chunk;
}

static void fetch(Chain* chain, uint8_t* input, Chunk chunk, const BlShortRows* job) {
  for (const BlSpan* span = job->spans; span < job->spans + job->span_count; ++span) {
    const uint8_t* from = span->from + (int32_t)chunk.plane * span->plane_stride + chunk.first_row * span->stride;
    if (span->pitch == span->stride) {
      chain_bytes(chain, input + span->start, from, (chunk.rows - 1) * span->stride + span->width);
    } else {
      chain_rows(chain, input + span->start, from, span->width, chunk.rows, span->pitch, span->stride);
    }
  }
}

void bl_short_rows(const BlShortRows* job, uint8_t* vtcm) {
  const uint32_t row_bytes = job->width * sizeof(uint32_t);
  uint8_t* const inputs[2] = {vtcm, vtcm + job->input_bytes};
  uint8_t* const outputs[2] = {vtcm + 2 * job->input_bytes, vtcm + 2 * job->input_bytes + job->chunk_rows * row_bytes};
  // The engine reads one chain while the other is being written.
  Chain chains[2];
  chains[0].count = chains[1].count = 0;

  Chunk chunk = chunk_after((Chunk){0}, job);
  fetch(&chains[!chunk.side], inputs[chunk.side], chunk, job);
  chain_start(&chains[!chunk.side]);
  Period period;
  build_period(&period, job);

  for (Chunk next; chunk.rows; chunk = next) {
    Chain* chain = &chains[chunk.side];  // it already holds the write of the chunk before
    next = chunk_after(chunk, job);
    if (next.rows) fetch(chain, inputs[next.side], next, job);
    dma_wait();  // for this chunk's input, and for its output buffer to be free
    chain_start(chain);
    gather_rows((HVX_Vector*)outputs[chunk.side], inputs[chunk.side], job->input_bytes, chunk.rows, &period);
    uint8_t* to = job->to + (int32_t)chunk.plane * job->plane_stride + chunk.first_row * row_bytes;
    chain_bytes(&chains[next.side], to, outputs[chunk.side], chunk.rows * row_bytes);
  }
  dma_wait();
  chain_start(&chains[chunk.side]);
  dma_wait();
}
