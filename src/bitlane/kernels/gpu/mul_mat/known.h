// Which operands a product has, as a template argument. A launch of a few microseconds would spend a good part of them
// on finding out.
#pragma once

#include "gpu/mul_mat/operands.h"

namespace bitlane {

enum Has : u32 {
  has_routing = 1 << 0,
  has_siblings = 1 << 1,  // several weights share the launch
  has_row_norm = 1 << 2,
  has_head_norm = 1 << 3,
  has_silu_gate = 1 << 4,
  has_other_gate = 1 << 5,
  has_residual = 1 << 6,
  has_halves = 1 << 7,  // an out or the residual has 16 bits
  has_quantized_x = 1 << 8,
  has_lookahead = 1 << 9,
};

// Each function returns its operand, with HAS spelled out to the compiler.
template <u32 HAS>
struct Known {
  template <u32 ANY, class T>
  static BL_INLINE T only_with(T value) {
    if constexpr (!(HAS & ANY)) return {};
    if (!value) __builtin_unreachable();
    return value;
  }

  static BL_INLINE Routing routing(const Routing& given) {
    return HAS & has_routing ? Routing{only_with<has_routing>(given.ids), given.experts, given.pairs_per_x}
                             : Routing{nullptr, 1, 1};
  }

  template <class Matrix>
  static BL_INLINE Activation<Matrix> activation(Activation<Matrix> given) {
    given.norm = only_with<has_row_norm | has_head_norm>(given.norm), given.head = only_with<has_head_norm>(given.head);
    given.gate.bytes = only_with<has_silu_gate | has_other_gate>(given.gate.bytes);
    if (HAS & has_silu_gate) given.curve = Curve::silu;
    return given;
  }

  static BL_INLINE Products::Place place(const Products& products, u32 block) {
    return HAS & has_siblings ? products.of_block(block) : products.place(0, block);
  }

  static BL_INLINE Rows out(const Rows& given) {
    return {given.bytes, given.stride, HAS & has_halves ? given.type : 0};
  }

  static BL_INLINE Rows residual(const Products& products) {
    return out({only_with<has_residual>(products.residual.bytes), products.residual.stride, products.residual.type});
  }
};

}  // namespace bitlane
