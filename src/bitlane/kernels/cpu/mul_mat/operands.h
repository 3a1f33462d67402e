// The operands of the kernels that read weights, as plans pass them.
#pragma once

#include "cpu/mul_mat/codec.h"

namespace bitlane {

// Dense rows of any float type. A branch for each vector costs less than a copy of each kernel for each type.
struct FloatRows {
  enum class Type : i64 { f32, f16, bf16 };

  void* data;
  i64 stride;
  Type type;

  // Calls visit(the row's first element).
  template <class Visit>
  BL_INLINE void with_row(i64 row, Visit visit) const {
    if (type == Type::f32) [[likely]]
      return visit(static_cast<f32*>(data) + row * stride);
    if (type == Type::f16) return visit(static_cast<f16*>(data) + row * stride);
    visit(static_cast<bf16*>(data) + row * stride);
  }

  BL_INLINE void put(i64 row, i64 column, Floats values, i64 count) const {
    with_row(row, [&](auto* to) BL_INLINE_LAMBDA { store(to + column, values, count); });
  }

  void fill_with_nan(i64 row, i64 size) const {
    for (i64 at = 0; at < size; at += LANES) put(row, at, splat(__builtin_nanf("")), size - at);
  }
};

// A matrix, or a stack of them.
struct Weights {
  const Codec* codec;
  const u8 *bytes, *tables;
  i64 rows, k, row_bytes, expert_bytes;

  BL_INLINE i64 tiles() const { return ceil_div<i64>(rows, LANES); }
  BL_INLINE i64 runs() const { return ceil_div<i64>(k, RUN); }

  BL_INLINE Tile tile(i64 index, i64 expert = 0) const {
    const i64 first = index * LANES;
    return {bytes + expert * expert_bytes + first * row_bytes, tables, lesser<i64>(LANES, rows - first), row_bytes, k};
  }
};

// out = records times weights + residual
struct Product {
  Weights weights;
  const u8* records;
  FloatRows out;
  Rows<const float> residual;

  BL_INLINE void finish(i64 token, i64 tile, Floats sums) const {
    const i64 row = tile * LANES, count = weights.rows - row;
    out.put(token, row, residual ? sums + load(residual[token] + row, count) : sums, count);
  }
};

// Lines up `units_of(product)` units for each product, and calls visit(product, begin, end) on this task's share.
template <class UnitsOf, class Visit>
BL_INLINE void for_share(const Task& task, List<Product> products, UnitsOf units_of, Visit visit) {
  i64 total = 0, before = 0;
  for (const Product& product : products) total += units_of(product);
  for (const Product& product : products) {
    const i64 units = units_of(product);
    const i64 begin = greater<i64>(task.begin(total) - before, 0), end = lesser(task.end(total) - before, units);
    if (begin < end) visit(product, begin, end);
    before += units;
  }
}

}  // namespace bitlane
