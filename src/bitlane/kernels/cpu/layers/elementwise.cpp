// Two matrices, element by element. A task owns a run of rows; a row that is broadcast has a stride of zero.
#include "cpu/layers/curves.h"

namespace bitlane {

BL_INLINE Floats add(Floats a, Floats b) { return a + b; }
BL_INLINE Floats mul(Floats a, Floats b) { return a * b; }
BL_INLINE Floats soft_cap(Floats a, Floats b) { return b * (2 * sigmoid(2 * a / b) - 1); }

template <Curve CURVE>
BL_INLINE Floats gated(Floats a, Floats b) {
  return curved(CURVE, a) * b;
}

template <Floats combine(Floats, Floats)>
void elementwise(Task task, Rows<float> out, Rows<const float> a, Rows<const float> b, i64 b_is_scalar, i64 rows,
                 i64 width) {
  for (i64 row = task.begin(rows), end = task.end(rows); row < end; ++row)
    for_each_vector(width, [&](i64 at, i64 count) BL_INLINE_LAMBDA {
      const Floats right = b_is_scalar ? splat(*b[row]) : load(b[row] + at, count);
      store(out[row] + at, combine(load(a[row] + at, count), right), count);
    });
}

void clamped_swiglu(Task task, Rows<float> out, Rows<const float> gate, Rows<const float> x, const i32* ids,
                    Rows<const float> gate_biases, Rows<const float> x_biases, float limit, float steepness, i64 rows,
                    i64 width) {
  for (i64 row = task.begin(rows), end = task.end(rows); row < end; ++row)
    for_each_vector(width, [&](i64 at, i64 count) BL_INLINE_LAMBDA {
      const auto biased = [&](Rows<const float> values, Rows<const float> biases) BL_INLINE_LAMBDA {
        return load(values[row] + at, count) + (ids ? load(biases[ids[row]] + at, count) : Floats{});
      };
      const Floats opening = min(splat(limit), biased(gate, gate_biases));
      const Floats value = max(splat(-limit), min(splat(limit), biased(x, x_biases)));
      store(out[row] + at, opening * sigmoid(steepness * opening) * (value + 1), count);
    });
}

}  // namespace bitlane

BL_ENTRY(add, bitlane::elementwise<bitlane::add>)
BL_ENTRY(mul, bitlane::elementwise<bitlane::mul>)
BL_ENTRY(soft_cap, bitlane::elementwise<bitlane::soft_cap>)
BL_ENTRY(silu_mul, bitlane::elementwise<bitlane::gated<bitlane::Curve::silu> >)
BL_ENTRY(gelu_tanh_mul, bitlane::elementwise<bitlane::gated<bitlane::Curve::gelu_tanh> >)
BL_ENTRY(gelu_mul, bitlane::elementwise<bitlane::gated<bitlane::Curve::gelu> >)
BL_ENTRY(relu_mul, bitlane::elementwise<bitlane::gated<bitlane::Curve::relu> >)
BL_ENTRY(clamped_swiglu, bitlane::clamped_swiglu)
