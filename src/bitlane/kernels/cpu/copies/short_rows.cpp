// Builds a dense destination of short rows from whole vectors, every input at once.
//
// The pattern of a vector's bytes repeats every few vectors, a period, so the plan works it out once, as taps: a tap
// loads one window of a source and moves some of its bytes into place. From period to period a window advances by an
// add. A task owns a run of periods.
#include "cpu/hints.h"

namespace bitlane {

using Window = Vector<i8>;

struct Tap {
  const u8* from;
  i64 plane_stride, advance;
  i64 ends_vector;         // the taps of one vector follow each other
  i8 picks[VECTOR_BYTES];  // which byte of its lane of the window each byte of the vector is, or -1 for those of other
                           // taps
};

// A byte can move within a lane: the whole vector with AVX-512, 16 bytes with AVX2 and NEON, and not at all on the
// portable target. The plan chooses its windows to suit.
BL_INLINE Window place(Window vector, Window window, Window picks) {
#if defined(BL_AVX512)
  const __mmask64 picked = _mm512_cmpge_epi8_mask(__m512i(picks), __m512i{});
  return Window(_mm512_mask_permutexvar_epi8(__m512i(vector), picked, __m512i(picks), __m512i(window)));
#elif defined(BL_AVX2)
  return vector | Window(_mm256_shuffle_epi8(__m256i(window), __m256i(picks)));
#elif defined(BL_NEON)
  return Window(vqtbx1q_u8(uint8x16_t(vector), uint8x16_t(window), uint8x16_t(picks)));
#else
  return vector | (window & (picks >= 0));
#endif
}

// One thread's loads keep too few cache misses in flight. Where a vector is a whole cache line, it is cheap to prefetch
// the one some periods on. Elsewhere two distant parts take turns.
constexpr int PERIODS_AHEAD = VECTOR_BYTES == LINE_BYTES ? 24 : 0, STREAMS = PERIODS_AHEAD ? 1 : 2;

// Several periods at once share the reading of each tap.
template <int PERIODS>
BL_INLINE void weave(u8* to, i64 period_bytes, List<Tap> taps, i64 plane, i64 period) {
  to += period * period_bytes;
  for (const Tap* tap = taps.begin(); tap != taps.end(); to += VECTOR_BYTES) {
    Window vectors[PERIODS] = {};
    do {
      const Window picks = load_as<Window>(tap->picks);
      const u8* from = tap->from + plane * tap->plane_stride + period * tap->advance;
      for (int i = 0; i < PERIODS; ++i, from += tap->advance) {
        if (PERIODS_AHEAD) prefetch<L2>(from + PERIODS_AHEAD * tap->advance);
        vectors[i] = place(vectors[i], load_as<Window>(from), picks);
      }
    } while (!tap++->ends_vector);
    for (int i = 0; i < PERIODS; ++i) {
      if (PERIODS_AHEAD) prefetch<L2>(to + (i + PERIODS_AHEAD) * period_bytes);
      store_as(to + i * period_bytes, vectors[i]);
    }
  }
}

void short_rows(Task task, u8* out, i64 plane_stride, i64 planes, i64 periods, i64 period_bytes, List<Tap> taps) {
  constexpr int AT_ONCE = 8;
  for (i64 at = task.begin(planes * periods), end = task.end(planes * periods); at < end;) {
    const i64 plane = at / periods, stop = lesser(periods, end - plane * periods);
    u8* to = out + plane * plane_stride;
    i64 period = at % periods;
    const i64 part = (stop - period) / (STREAMS * AT_ONCE) * AT_ONCE;
    for (i64 first = period; first < period + part; first += AT_ONCE)
      for (int stream = 0; stream < STREAMS; ++stream)
        weave<AT_ONCE>(to, period_bytes, taps, plane, first + stream * part);
    period += STREAMS * part;
    for (; period < stop; ++period) weave<1>(to, period_bytes, taps, plane, period);
    at = plane * periods + stop;
  }
}

}  // namespace bitlane

BL_ENTRY(short_rows, bitlane::short_rows)
