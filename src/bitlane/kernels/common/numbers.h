// Number types and conversions for every target. No standard header is used: run-time compilers have none.
#pragma once

#if defined(__CUDACC__) || defined(__HIP__)
#define BL_INLINE __device__ __forceinline__
#else
#define BL_INLINE inline __attribute__((always_inline))
#endif

namespace bitlane {

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

// Storage types, named as plans name them. Arithmetic goes through to_float and from_float.
using f32 = float;
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};
struct F8_E4M3 {  // only weights have this type
  u8 bits;
};

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

template <class To, class From>
BL_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
#ifdef __CUDACC_RTC__
  memcpy(&to, &from, sizeof to);
#else
  __builtin_memcpy(&to, &from, sizeof to);
#endif
  return to;
}

template <class T>
BL_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
BL_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
BL_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

BL_INLINE float to_float(float value) { return value; }

BL_INLINE float to_float(bf16 value) { return bit_cast<float>(u32(value.bits) << 16); }

BL_INLINE float to_float(f16 value) {
#if defined(__CUDA_ARCH__)
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
#elif defined(__aarch64__)
  return bit_cast<__fp16>(value);  // GCC 12 has no _Float16 in C++ there
#elif defined(__F16C__) || defined(__HIP__)
  return bit_cast<_Float16>(value);
#else
  // With its bits moved into place, a half is its float times 2^-112, subnormals included.
  const u32 sign = u32(value.bits & 0x8000) << 16, magnitude = u32(value.bits & 0x7FFF) << 13;
  const u32 finite = bit_cast<u32>(bit_cast<float>(magnitude) * 0x1p112f);
  return bit_cast<float>(sign | (magnitude >= 0x7C00u << 13 ? magnitude | 0x7F800000 : finite));
#endif
}

// A 256th of a float8 as an f16, from the float8's bits with their sign extended to 16. `Bits` may be a vector.
// Both types put their subnormals under the same exponent, so a shift does it. That leaves a copy of the sign in the
// top bit of the exponent. One more step carries into that bit for the NaN alone, so the XOR sets it for that alone.
template <class Bits>
BL_INLINE Bits shrunk_float8(Bits extended) {
  const Bits moved = extended << 7;
  return moved ^ ((moved + 0x80) & 0x4000);
}

constexpr float FLOAT8_SHRINK = 256;

BL_INLINE float to_float(F8_E4M3 value) { return FLOAT8_SHRINK * to_float(f16{shrunk_float8<u16>(i8(value.bits))}); }

// Rounds to nearest, ties to even.
template <class To>
BL_INLINE To from_float(float value) {
  if constexpr (is_same<To, bf16>) {
    const u32 bits = bit_cast<u32>(value);
    return {u16(value != value ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)};
  } else if constexpr (is_same<To, f16>) {
#if defined(__CUDA_ARCH__)
    f16 result;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
    return result;
#elif defined(__aarch64__)
    return bit_cast<f16>(__fp16(value));
#elif defined(__F16C__) || defined(__HIP__)
    return bit_cast<f16>(_Float16(value));
#else
    const u32 sign = bit_cast<u32>(value) >> 16 & 0x8000, magnitude = bit_cast<u32>(value) & 0x7FFFFFFF;
    if (magnitude > 0x7F800000) return {u16(sign | 0x7E00)};
    if (magnitude >= 0x47800000) return {u16(sign | 0x7C00)};
    // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so adding 0.5 does the rounding.
    if (magnitude < 0x38800000) return {u16(sign | bit_cast<u32>(bit_cast<float>(magnitude) + 0.5f))};
    return {u16(sign | (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13)};
#endif
  } else {
    return value;
  }
}

}  // namespace bitlane
