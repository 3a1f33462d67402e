// The curves of ops/curve.py. Each is x * sigmoid(p(x)) for an odd polynomial p, and so costs one exponential.
#pragma once

#include "common/numbers.h"

namespace bitlane {

enum class Curve : i64 { silu, gelu_tanh, gelu, relu };

// p(x), for a float or a vector of them.
template <class T>
BL_INLINE T steepened(Curve curve, T x) {
  if (curve == Curve::silu) return x;
  if (curve == Curve::relu) return x * 1e30f;  // which makes the sigmoid a step
  const T y = x * x;
  if (curve == Curve::gelu_tanh) return x * (1.59576912f + y * 0.0713548163f);  // as 1 + tanh(z) = 2 sigmoid(2 z)
  // The minimax fit to the logit of the normal distribution. GELU is then right to 7e-8, apart from rounding.
  const T tail = -1.10479893e-4f + y * (7.9381554e-6f + y * (-2.66888494e-7f + y * 3.61112595e-9f));
  return x * (1.59576843f + y * (0.0726685687f + y * (-6.62613e-5f + y * tail)));
}

}  // namespace bitlane
