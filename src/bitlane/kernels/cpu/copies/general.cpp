// Copies or converts between any two layouts, one word or element at a time, in the destination's order.
// A task owns an even share of every move.
#include <array>
#include <bit>

#include "common/convert.h"
#include "cpu/copies/loops.h"
#include "cpu/hints.h"

namespace bitlane {

constexpr int LONG_STRETCH = 16, UNROLLED = 4;

template <class To, class From>
BL_INLINE void copy_each(u8* __restrict to, const u8* __restrict from, i64 count, i64 to_stride, i64 from_stride) {
  for (i64 i = 0; i < count; ++i) store_as(to + i * to_stride, convert<To>(load_as<From>(from + i * from_stride)));
}

// LANES elements, of which one side is float16.
template <class To, class From>
BL_INLINE void convert_vector(u8* to, const u8* from, i64 to_stride, i64 from_stride) {
  using Halves = Vector<u16, LANES>;
  if constexpr (is_same<From, f16>) {
    Halves halves = {};
    if (from_stride == sizeof(f16))
      halves = load_as<Halves>(from);
    else
      BL_UNROLLED_FOR (int i = 0; i < LANES; ++i) halves[i] = load_as<u16>(from + i * from_stride);
    const Floats values = load(reinterpret_cast<const f16*>(&halves));
    const u8* floats = reinterpret_cast<const u8*>(&values);
    if (to_stride == sizeof(To)) return copy_each<To, f32>(to, floats, LANES, sizeof(To), sizeof(f32));
    copy_each<To, f32>(to, floats, LANES, to_stride, sizeof(f32));
  } else {
    Floats values = {};
    if (from_stride != sizeof(From))
      values = from_lanes([&](int i) { return convert<f32>(load_as<From>(from + i * from_stride)); });
    else if constexpr (is_same<From, i32>)
      values = __builtin_convertvector(load_as<Ints>(from), Floats);
    else
      values = load(reinterpret_cast<const From*>(from));
    Halves halves;
    store(reinterpret_cast<f16*>(&halves), values);
    if (to_stride == sizeof(f16)) return store_as(to, halves);
    BL_UNROLLED_FOR (int i = 0; i < LANES; ++i) store_as<u16>(to + i * to_stride, halves[i]);
  }
}

// With constant strides, the compiler makes vector loops of the common long stretches.
template <class To, class From>
BL_INLINE void copy_long_stretch(u8* to, const u8* from, i64 count, i64 to_stride, i64 from_stride) {
  constexpr i64 TO = sizeof(To), FROM = sizeof(From);
  if constexpr (is_same<To, From>) {
    if (to_stride == TO && from_stride == 0) return copy_each<To, From>(to, from, count, TO, 0);
    if (to_stride == TO && from_stride == -FROM) return copy_each<To, From>(to, from, count, TO, -FROM);
    if (to_stride == TO && from_stride == 2 * FROM) return copy_each<To, From>(to, from, count, TO, 2 * FROM);
    if (to_stride == TO && from_stride == 3 * FROM) return copy_each<To, From>(to, from, count, TO, 3 * FROM);
    if (to_stride == TO && from_stride == 4 * FROM) return copy_each<To, From>(to, from, count, TO, 4 * FROM);
  } else if constexpr (is_same<To, f16> || is_same<From, f16>) {
    // It does not know the vector conversions of float16, though.
    for (; count >= LANES; count -= LANES, to += LANES * to_stride, from += LANES * from_stride)
      convert_vector<To, From>(to, from, to_stride, from_stride);
  } else if (to_stride == TO && from_stride == FROM) {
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

void copy_words(Task task, const Move& move, i64 word) {
  constexpr std::array BY_WIDTH{general_copy<u8>, general_copy<u16>, general_copy<u32>, general_copy<u64>,
                                general_copy<Vector<u8, 16> >};
  BY_WIDTH[std::countr_zero(u64(word))](task, {&move, &move + 1});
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
