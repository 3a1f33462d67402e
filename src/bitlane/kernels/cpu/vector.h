// Vectors of the instruction set being compiled: BL_AVX512, BL_AVX2, BL_NEON or BL_PORTABLE.
//
// These are the compiler's own vector types, so arithmetic, comparisons and `mask ? a : b` work on every target,
// and they pass to and from intrinsics with a cast.
#pragma once

#include <utility>

#include "common/entry.h"

#ifdef __aarch64__
#include <arm_neon.h>
#elif !defined(BL_PORTABLE)
// GCC 12 warns of the vectors that its own intrinsics leave undefined on purpose.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#define BL_INLINE_LAMBDA __attribute__((always_inline))

namespace bitlane {

#if defined(BL_AVX512)
constexpr int VECTOR_BYTES = 64, VECTOR_REGISTERS = 32;
#elif defined(BL_AVX2)
constexpr int VECTOR_BYTES = 32, VECTOR_REGISTERS = 16;
#elif defined(BL_NEON)
constexpr int VECTOR_BYTES = 16, VECTOR_REGISTERS = 32;
#else
constexpr int VECTOR_BYTES = 16, VECTOR_REGISTERS = 16;
#endif
constexpr int LANES = VECTOR_BYTES / 4;

template <class T, int COUNT = VECTOR_BYTES / sizeof(T)>
using Vector [[gnu::vector_size(COUNT * sizeof(T))]] = T;
using Floats = Vector<float>;
using Ints = Vector<i32>;
using Words = Vector<u32>;

// Unaligned accesses of any type.
template <class T>
BL_INLINE T load_as(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
BL_INLINE void store_as(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// Subtracting zero keeps every value, -0 included, so it compiles to the bare broadcast.
BL_INLINE Floats splat(float value) { return value - Floats{}; }

// With only 16 registers, GCC would rather load a value again at each use, and the loads become the limit.
BL_INLINE Floats in_register(Floats values) {
#ifdef BL_AVX2
  asm("" : "+x"(values));
#endif
  return values;
}

// LANES elements, as floats.
BL_INLINE Floats load(const float* from) { return load_as<Floats>(from); }

BL_INLINE Floats load(const bf16* from) {
#if defined(BL_AVX512)
  return Floats(Words(_mm512_cvtepu16_epi32(load_as<__m256i>(from))) << 16);
#elif defined(BL_AVX2)
  return Floats(Words(_mm256_cvtepu16_epi32(load_as<__m128i>(from))) << 16);
#else
  return Floats(__builtin_convertvector(load_as<Vector<u16, LANES> >(from), Words) << 16);
#endif
}

BL_INLINE Floats load(const f16* from) {
#if defined(BL_AVX512)
  return _mm512_cvtph_ps(load_as<__m256i>(from));
#elif defined(BL_AVX2)
  return _mm256_cvtph_ps(load_as<__m128i>(from));
#elif defined(BL_NEON)
  return vcvt_f32_f16(load_as<float16x4_t>(from));
#else
  Floats values = {};
  for (int lane = 0; lane < LANES; ++lane) values[lane] = to_float(load_as<f16>(from + lane));
  return values;
#endif
}

BL_INLINE Floats load(const F8_E4M3* from) {
  using Halves = Vector<u16, LANES>;
#if defined(BL_AVX512)
  const Halves extended = Halves(_mm256_cvtepi8_epi16(load_as<__m128i>(from)));
#elif defined(BL_AVX2)
  const Halves extended = Halves(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load_as<i64>(from))));
#else
  const Halves extended = __builtin_convertvector(load_as<Vector<i8, LANES> >(from), Halves);
#endif
  const Halves halves = shrunk_float8(extended);
  return FLOAT8_SHRINK * load(reinterpret_cast<const f16*>(&halves));
}

BL_INLINE void store(float* to, Floats values) { store_as(to, values); }

template <class Half>
BL_INLINE void store(Half* to, Floats values) {
#if defined(BL_AVX512)
  if constexpr (is_same<Half, f16>) return store_as(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(BL_AVX2)
  if constexpr (is_same<Half, f16>) return store_as(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(BL_NEON)
  if constexpr (is_same<Half, f16>) return store_as(to, vcvt_f16_f32(values));
#endif
  for (int lane = 0; lane < LANES; ++lane) store_as(to + lane, from_float<Half>(values[lane]));
}

// The first `count` elements, or LANES if there are more; other lanes are zero and other memory is not touched.
template <class T>
BL_INLINE Floats load(const T* from, i64 count) {
  if (count >= LANES) [[likely]]
    return load(from);
  T padded[VECTOR_BYTES / sizeof(T)] = {};
#if defined(BL_AVX512)
  store_as(padded, _mm512_maskz_loadu_epi8(_bzhi_u64(~0ull, count * sizeof(T)), from));
#else
  for (i64 lane = 0; lane < count; ++lane) padded[lane] = from[lane];
#endif
  return load(padded);
}

template <class T>
BL_INLINE void store(T* to, Floats values, i64 count) {
  if (count >= LANES) [[likely]]
    return store(to, values);
  T padded[VECTOR_BYTES / sizeof(T)] = {};
  store(padded, values);
#if defined(BL_AVX512)
  _mm512_mask_storeu_epi8(to, _bzhi_u64(~0ull, count * sizeof(T)), load_as<__m512i>(padded));
#else
  for (i64 lane = 0; lane < count; ++lane) to[lane] = padded[lane];
#endif
}

// These give b if either is a NaN.
#if defined(BL_AVX512)
BL_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
BL_INLINE Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
#elif defined(BL_AVX2)
BL_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
BL_INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
#else
BL_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
BL_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
#endif

// a * b + c. Left to itself, the compiler may fuse that in one copy of a loop and not in another, which changes bits.
BL_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(BL_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(BL_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(BL_NEON)
  return vfmaq_f32(c, a, b);
#elif defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA)
  for (int lane = 0; lane < LANES; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
#else
  return a * b + c;
#endif
}

BL_INLINE Floats abs(Floats values) { return Floats(Words(values) & 0x7FFFFFFF); }
BL_INLINE Floats square(Floats values) { return values * values; }

// Whether a comparison holds in every lane.
BL_INLINE bool all(Ints mask) {
#if defined(BL_AVX512)
  return _mm512_movepi32_mask(__m512i(mask)) == 0xFFFF;
#elif defined(BL_AVX2)
  return _mm256_movemask_ps(Floats(mask)) == 0xFF;
#else
  return mask[0] & mask[1] & mask[2] & mask[3];
#endif
}

// The vector whose lane i is lane_value(i). The compiler makes one shuffle of it where it can.
template <class LaneValue>
BL_INLINE Floats from_lanes(LaneValue lane_value) {
  return [&]<int... LANE>(std::integer_sequence<int, LANE...>)
             BL_INLINE_LAMBDA { return Floats{lane_value(LANE)...}; }(std::make_integer_sequence<int, LANES>{});
}

// Lane i trades places with lane i ^ DISTANCE.
template <int DISTANCE>
BL_INLINE Floats swap_lanes(Floats values) {
  return from_lanes([&](int lane) BL_INLINE_LAMBDA { return values[lane ^ DISTANCE]; });
}

// Combines the two halves of a vector until one lane is left.
template <int COUNT, class Combine>
BL_INLINE float reduce(Vector<float, COUNT> values, Combine combine) {
  if constexpr (COUNT == 2) {
    return combine(values[0], values[1]);
  } else {
    struct Halves {
      Vector<float, COUNT / 2> low, high;
    };
    const auto [low, high] = bit_cast<Halves>(values);
    return reduce<COUNT / 2>(combine(low, high), combine);
  }
}

BL_INLINE float sum_of(Floats values) {
  return reduce<LANES>(values, [](auto a, auto b) { return a + b; });
}

BL_INLINE float max_of(Floats values) {
  return reduce<LANES>(values, [](auto a, auto b) { return a > b ? a : b; });
}

// Lane i is the sum of vectors[i]. Each step folds two vectors into one, which is far cheaper than a sum_of for each.
template <int COUNT = LANES>
BL_INLINE Floats sums_of(const Floats* vectors) {
  if constexpr (COUNT == 1) {
    return *vectors;
  } else {
    constexpr int HALF = COUNT / 2;
    const Floats low = sums_of<HALF>(vectors), high = sums_of<HALF>(vectors + HALF);
    const Ints in_high = from_lanes([](int lane) BL_INLINE_LAMBDA { return float(lane & HALF); }) != 0;
    return (in_high ? high : low) + swap_lanes<HALF>(in_high ? low : high);
  }
}

// e^x to about 2e-7, or |x| times 2e-8 if that is more. It is exactly 0 below -87.7 and infinite above 88.4, and a NaN
// stays one.
BL_INLINE Floats exp(Floats x) {
  constexpr float LOG2_E = 1.44269504f;
  // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits; 127 is the exponent's bias.
  constexpr float ROUNDER = 0x1.8p23f + 127;
  x = min(splat(89), max(splat(-88), x));
  const Floats rounded = x * LOG2_E + ROUNDER, r = x * LOG2_E - (rounded - ROUNDER);
  // The minimax fit of 2^r for |r| <= 1/2.
  const Floats fit =
      1 + r * (0.693146978f + r * (0.240222421f + r * (0.0555073375f + r * (0.00967151297f + r * 0.00132647274f))));
  return fit * Floats(Words(rounded) << 23);
}

BL_INLINE Floats sigmoid(Floats x) { return 1 / (1 + exp(-x)); }
BL_INLINE Floats silu(Floats x) { return x / (1 + exp(-x)); }

// log(1 + e^x) = max(x, 0) + 2 atanh(z), where z = 1 / (1 + 2 e^|x|) is at most a third, so that its series is short.
BL_INLINE Floats softplus(Floats x) {
  const Floats z = 1 / (1 + 2 * exp(abs(x))), y = z * z;
  const Floats series =
      1 + y * (1 / 3.f + y * (1 / 5.f + y * (1 / 7.f + y * (1 / 9.f + y * (1 / 11.f + y * (1 / 13.f))))));
  return max(x, Floats{}) + 2 * z * series;
}

}  // namespace bitlane
