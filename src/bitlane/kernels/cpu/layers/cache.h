// A cache of either type, as attention reads it and prepare_attention writes it.
#pragma once

#include "common/q8_cache.h"
#include "cpu/layers/views.h"

namespace bitlane {

static_assert(Q8_BLOCK % LANES == 0, "a vector has one scale");

struct AnyCache {
  Cache<f16> cache;
  i64 is_q8;

  // Cells of one page, from `position` on, into rows of floats or halves.
  template <class T>
  BL_INLINE void read(Rows<T> to, const i32* pages, i64 head, i64 position, i64 count, i64 size) const {
    if (!is_q8) {
      const f16* cells = cache.cell(pages, head, position, size);
      for (i64 row = 0; row < count; ++row) convert_row(to[row], cells + row * size, size);
      return;
    }
    auto [codes, scales] = Q8Cells::at(cache, pages, head, position, size);
    for (i64 row = 0; row < count; ++row, codes += size, scales += q8_blocks(size)) {
      for_each_vector(size, [&](i64 at, i64 lanes) BL_INLINE_LAMBDA {
        store(to[row] + at, levels(codes + at) * to_float(scales[u64(at) / Q8_BLOCK]), lanes);
      });
    }
  }

  void write(const i32* pages, i64 head, i64 position, const float* x, i64 size) const {
    if (!is_q8) {
      f16* own = cache.cell(pages, head, position, size);
      return for_each_vector(size, [&](i64 at, i64 count) BL_INLINE_LAMBDA {
        const Floats values = load(x + at, count);
        store(own + at, abs(values) < LEAST_PAST_F16 ? values : splat(__builtin_nanf("")), count);
      });
    }
    const auto [codes, scales] = Q8Cells::at(cache, pages, head, position, size);
    for (i64 first = 0; first < size; first += Q8_BLOCK) {
      const i64 end = lesser(first + Q8_BLOCK, size);
      u32 peak = 0;
      for (i64 at = first; at < end; ++at) peak = greater(peak, magnitude_bits(x[at]));
      const float scale = to_float(scales[first / Q8_BLOCK] = q8_scale(peak));
      for (i64 at = first; at < end; ++at) codes[at] = q8_code(x[at], scale);
    }
  }

 private:
  // It may read past a cell, as more of the page always follows.
  static BL_INLINE Floats levels(const u8* codes) {
#if defined(BL_AVX512)
    const Ints wide = Ints(_mm512_cvtepu8_epi32(load_as<__m128i>(codes)));
#elif defined(BL_AVX2)
    const Ints wide = Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_as<i64>(codes))));
#else
    const Ints wide = __builtin_convertvector(load_as<Vector<u8, LANES> >(codes), Ints);
#endif
    return __builtin_convertvector(wide - Q8_ZERO, Floats);
  }
};

}  // namespace bitlane
