// Fast approximations, and pairs of 16-bit floats.
#pragma once

#include "gpu/intrinsics/target.h"

namespace bitlane {

// The greater of two floats with no sign bit, or NaN if either is.
BL_INLINE float max_or_nan(float a, float b) {
#if BL_PTX >= 80
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return bit_cast<float>(greater(bit_cast<u32>(a), bit_cast<u32>(b)));  // as integers, NaNs are the greatest
#endif
}

BL_INLINE float fast_exp2(float x) {
#if BL_PTX
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#elif defined(__HIP__)
  return __builtin_amdgcn_exp2f(x);
#else
  return __builtin_exp2f(x);
#endif
}

BL_INLINE float fast_log2(float x) {
#if BL_PTX
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#elif defined(__HIP__)
  return __builtin_amdgcn_logf(x);
#else
  return __builtin_log2f(x);
#endif
}

// These two are accurate from -pi to pi.
BL_INLINE float fast_sin(float x) {
#if BL_PTX
  asm("sin.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return __builtin_sinf(x);
#endif
}

BL_INLINE float fast_cos(float x) {
#if BL_PTX
  asm("cos.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return __builtin_cosf(x);
#endif
}

BL_INLINE float fast_reciprocal(float x) {
#if BL_PTX
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#elif defined(__HIP__)
  return __builtin_amdgcn_rcpf(x);
#else
  return 1 / x;
#endif
}

BL_INLINE float fast_rsqrt(float x) {
#if BL_PTX
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#elif defined(__HIP__)
  return __builtin_amdgcn_rsqf(x);
#else
  return 1 / __builtin_sqrtf(x);
#endif
}

// Two floats, rounded to f16 or bf16, in one word.
template <class Half>
BL_INLINE u32 pack_pair(float low, float high) {
#if BL_PTX >= 80
  u32 pair;
  if constexpr (is_same<Half, f16>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  if constexpr (is_same<Half, bf16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return from_float<Half>(low).bits | u32(from_float<Half>(high).bits) << 16;
#endif
}

// Element 0 or 1 of such a word.
template <class Half>
BL_INLINE float unpack_pair(u32 pair, int which) {
  return to_float(Half{u16(pair >> 16 * which)});
}

// Two float8 as a pair of f16, which is exact.
BL_INLINE u32 widen_float8(u16 pair) {
#if BL_PTX >= 89
  u32 result;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(result) : "h"(pair));
  return result;
#else
  return pack_pair<f16>(to_float(F8_E4M3{u8(pair)}), to_float(F8_E4M3{u8(pair >> 8)}));
#endif
}

#ifdef __HIP__
using HalfPair = _Float16 __attribute__((ext_vector_type(2)));
#endif

// a * b + c for pairs of f16.
BL_INLINE u32 fma_pairs(u32 a, u32 b, u32 c) {
#if BL_PTX
  u32 result;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
#elif defined(__HIP__)
  return bit_cast<u32>(__builtin_elementwise_fma(bit_cast<HalfPair>(a), bit_cast<HalfPair>(b), bit_cast<HalfPair>(c)));
#else
  const auto one = [=](int i) { return fmaf(unpack_pair<f16>(a, i), unpack_pair<f16>(b, i), unpack_pair<f16>(c, i)); };
  return pack_pair<f16>(one(0), one(1));
#endif
}

}  // namespace bitlane
