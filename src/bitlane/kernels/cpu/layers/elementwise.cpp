// Two matrices, element by element. A task owns a run of rows; a row that is broadcast has a stride of zero.
#include "cpu/layers/views.h"

namespace bitlane {

BL_INLINE Floats add(Floats a, Floats b) { return a + b; }
BL_INLINE Floats mul(Floats a, Floats b) { return a * b; }
BL_INLINE Floats silu_mul(Floats a, Floats b) { return silu(a) * b; }

template <Floats combine(Floats, Floats)>
void elementwise(Task task, Rows<float> out, Rows<const float> a, Rows<const float> b, i64 rows, i64 width) {
  for (i64 row = task.begin(rows), end = task.end(rows); row < end; ++row)
    for_each_vector(width, [&](i64 at, i64 count) BL_INLINE_LAMBDA {
      store(out[row] + at, combine(load(a[row] + at, count), load(b[row] + at, count)), count);
    });
}

}  // namespace bitlane

BL_ENTRY(add, bitlane::elementwise<bitlane::add>)
BL_ENTRY(mul, bitlane::elementwise<bitlane::mul>)
BL_ENTRY(silu_mul, bitlane::elementwise<bitlane::silu_mul>)
