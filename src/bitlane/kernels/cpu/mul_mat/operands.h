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

  // Tiles `begin`, `begin + step` and so on, before `end`.
  BL_INLINE Tiles select(i64 begin, i64 end, i64 step = 1, i64 expert = 0) const {
    Tiles selected{codec, tables, row_bytes, k};
    selected.count = ceil_div(end - begin, step);
    for (int i = 0; i < STREAMS; ++i) {
      const i64 tile = begin + lesser(i, selected.count - 1) * step;
      selected.bytes[i] = bytes + expert * expert_bytes + tile * LANES * row_bytes;
      selected.rows[i] = lesser<i64>(LANES, rows - tile * LANES);
    }
    return selected;
  }

  BL_INLINE Tiles tile(i64 index, i64 expert = 0) const { return select(index, index + 1, 1, expert); }
};

// out = records times weights + residual
struct Product {
  Weights weights;
  const Codec* codec;  // that multiplies: the weights' own, or the matrix unit's
  const u8* records;
  FloatRows out;
  Rows<const float> residual;

  // Stores that miss the cache wait for one another, and prefetches do not.
  BL_INLINE void expect(i64 token, i64 tile, int tiles) const {
    for (i64 row = tile * LANES; row < (tile + tiles) * LANES; row += LINE_FLOATS) {
      out.with_row(token, [&](auto* to) BL_INLINE_LAMBDA { __builtin_prefetch(to + row, 1); });
      if (residual) __builtin_prefetch(residual[token] + row);
    }
  }

  BL_INLINE void finish(i64 token, i64 tile, Floats sums) const {
    const i64 row = tile * LANES, count = weights.rows - row;
    out.put(token, row, residual ? sums + load(residual[token] + row, count) : sums, count);
  }

  // Tiles `begin` to `end` times the `tokens` of `x`. Token i has row_of(i) of the output.
  template <class RowOf>
  BL_INLINE void stream(i64 expert, i64 begin, i64 end, const u8* x, i64 tokens, Floats* sums, RowOf row_of) const {
    const i64 step = ceil_div<i64>(end - begin, STREAMS);
    for (i64 first = begin; first < begin + step; ++first) {
      const Tiles tiles = weights.select(first, end, step, expert);
      codec->multiply_tiles(sums, tiles, x, tokens);
      for (int tile = 0; tile < tiles.count; ++tile)
        for (i64 token = 0; token < tokens; ++token)
          finish(row_of(token), first + tile * step, sums[tile * tokens + token]);
    }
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
