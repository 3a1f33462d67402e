// Copies or converts between any two layouts, one word or element at a time, in the destination's order.
// A task owns an even share of every move.
#include "common/convert.h"
#include "cpu/copies/move.h"

namespace bitlane {

// LANES dense elements.
template <class To, class From>
BL_INLINE void convert_vector(u8* to, const u8* from) {
  Floats values;
  if constexpr (is_same<From, i32>) {
    values = __builtin_convertvector(load_as<Ints>(from), Floats);
  } else {
    values = load(reinterpret_cast<const From*>(from));
  }
  if constexpr (is_same<To, i32>) {
    store_as(to, __builtin_convertvector(abs(values) < 0x1p31f ? values : splat(-0x1p31f), Ints));
  } else {
    store(reinterpret_cast<To*>(to), values);
  }
}

template <class To, class From = To>
void general_copy(Task task, List<Move> moves) {
  for (const Move& move : moves) {
    const i64 to_stride = move.axes[0].to_stride, from_stride = move.axes[0].from_stride;
    for_each_stretch(task, move, [=](u8* to, const u8* from, i64 count) {
      if constexpr (!is_same<To, From>)
        if (to_stride == sizeof(To) && from_stride == sizeof(From))
          for (; count >= LANES; count -= LANES, to += LANES * sizeof(To), from += LANES * sizeof(From))
            convert_vector<To, From>(to, from);
      for (; count; --count, to += to_stride, from += from_stride) store_as(to, convert<To>(load_as<From>(from)));
    });
  }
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
