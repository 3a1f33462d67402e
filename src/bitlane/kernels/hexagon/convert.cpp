// Any layout into another type, one element at a time, by way of float32. This file alone is C++, so that it rounds
// with the same code as every other device; it has C linkage and needs no runtime.
#include "common/convert.h"

#include "hexagon/planes.h"

using namespace bitlane;

// Calls `visit` with the element at `address`.
template <class Visit>
BL_INLINE void with_element(BlType type, const uint8_t* address, Visit visit) {
  switch (type) {
    case BL_F32:
      return visit(*(f32*)address);
    case BL_F16:
      return visit(*(f16*)address);
    case BL_BF16:
      return visit(*(bf16*)address);
    case BL_I32:
      return visit(*(i32*)address);
  }
}

template <class To>
BL_INLINE void assign(To& to, float value) {
  to = convert<To>(value);
}

void bl_convert(const BlMove* move, BlType to_type, BlType from_type) {
  FOR_EACH_ELEMENT(move, {
    float value = 0;
    with_element(from_type, from, [&](auto element) { value = convert<f32>(element); });
    with_element(to_type, to, [&](auto& element) { assign(element, value); });
  });
}
