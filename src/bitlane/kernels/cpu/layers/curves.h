// The curves of gates, on vectors.
#pragma once

#include "common/curves.h"
#include "cpu/layers/views.h"

namespace bitlane {

BL_INLINE Floats curved(Curve curve, Floats x) {
  return curve == Curve::relu ? max(Floats{}, x) : x / (1 + exp(-steepened(curve, x)));
}

}  // namespace bitlane
