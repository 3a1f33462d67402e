// Copies or converts between any two layouts, one word or element at a time, in the destination's order.
// A task owns an even share of every move.
#include "common/convert.h"
#include "cpu/copies/move.h"

namespace bitlane {

constexpr int LONG_STRETCH = 16, UNROLLED = 4;

template <class To, class From>
BL_INLINE void copy_each(u8* __restrict to, const u8* __restrict from, i64 count, i64 to_stride, i64 from_stride) {
  for (i64 i = 0; i < count; ++i) store_as(to + i * to_stride, convert<To>(load_as<From>(from + i * from_stride)));
}

// With constant strides, the compiler makes vector loops of the common long stretches.
template <class To, class From>
BL_INLINE void copy_long_stretch(u8* to, const u8* from, i64 count, i64 to_stride, i64 from_stride) {
  constexpr i64 TO = sizeof(To), FROM = sizeof(From);
  if constexpr (is_same<To, From>) {
    if (to_stride == TO && from_stride == 0) return copy_each<To, From>(to, from, count, TO, 0);
    if (to_stride == TO && from_stride == -FROM) return copy_each<To, From>(to, from, count, TO, -FROM);
  } else if (to_stride == TO && from_stride == FROM) {
    // It does not know the vector conversions of float16, though.
    if constexpr ((is_same<To, f16> && is_same<From, f32>) || (is_same<To, f32> && is_same<From, f16>))
      for (; count >= LANES; count -= LANES, to += LANES * TO, from += LANES * FROM)
        store(reinterpret_cast<To*>(to), load(reinterpret_cast<const From*>(from)));
    return copy_each<To, From>(to, from, count, TO, FROM);
  }
  for (; count >= UNROLLED; count -= UNROLLED, to += UNROLLED * to_stride, from += UNROLLED * from_stride)
    copy_each<To, From>(to, from, UNROLLED, to_stride, from_stride);
  copy_each<To, From>(to, from, count, to_stride, from_stride);
}

template <class To, class From>
BL_INLINE void copy_stretch(u8* to, const u8* from, i64 count, i64 to_stride, i64 from_stride) {
  if (count >= LONG_STRETCH) return copy_long_stretch<To, From>(to, from, count, to_stride, from_stride);
  copy_each<To, From>(to, from, count, to_stride, from_stride);
}

template <class To, class From = To>
void general_copy(Task task, List<Move> moves) {
  copy_shares<copy_stretch<To, From> >(task, moves);
}

}  // namespace bitlane

using namespace bitlane;

BL_ENTRY(general_copy_1, general_copy<u8>)
BL_ENTRY(general_copy_2, general_copy<u16>)
BL_ENTRY(general_copy_4, general_copy<u32>)
BL_ENTRY(general_copy_8, general_copy<u64>)
BL_ENTRY(general_copy_16, general_copy<Vector<u8, 16> >)

#define BL_CONVERSIONS(A, B)                           \
  BL_ENTRY(general_copy_##A##_##B, general_copy<A, B>) \
  BL_ENTRY(general_copy_##B##_##A, general_copy<B, A>)
BL_CONVERSIONS(f32, f16)
BL_CONVERSIONS(f32, bf16)
BL_CONVERSIONS(f32, i32)
BL_CONVERSIONS(f16, bf16)
BL_CONVERSIONS(f16, i32)
BL_CONVERSIONS(bf16, i32)
