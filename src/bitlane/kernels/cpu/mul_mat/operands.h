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
  i64 has_deep_l1;  // this processor's L1 has misses enough in flight to stream through

  BL_INLINE i64 tiles() const { return ceil_div<i64>(rows, LANES); }
  BL_INLINE i64 runs() const { return ceil_div<i64>(k, RUN); }

  // Tiles `begin`, `begin + step` and so on, before `end`.
  BL_INLINE Tiles select(i64 begin, i64 end, i64 step = 1, i64 expert = 0) const {
    Tiles selected{codec, tables, row_bytes, k, has_deep_l1 != 0};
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

  // Writes sums[token * stride + i] for the `tokens` from `first` on, and for `tiles` neighbouring tiles.
  BL_INLINE void finish(i64 first, i64 tokens, i64 tile, int tiles, const Floats* sums, int stride) const {
    const i64 row = tile * LANES, rows = weights.rows - row, out_stride = out.stride;
    const Rows<const float> added = residual;
    out.with_row(first, [&](auto* to) BL_INLINE_LAMBDA {
      for (i64 token = 0; token < tokens; ++token, to += out_stride, sums += stride) {
        for (int i = 0; i < tiles && i * LANES < rows; ++i) {
          const i64 at = row + i * LANES, count = rows - i * LANES;
          store(to + at, added ? sums[i] + load(added[first + token] + at, count) : sums[i], count);
        }
      }
    });
  }

  // Prefetches for such a `finish`. Stores that miss the cache wait for one another, and prefetches do not.
  BL_INLINE void expect(i64 first, i64 tokens, i64 tile, int tiles) const {
    const auto fetch = [&](const auto* row, i64 stride) BL_INLINE_LAMBDA {
      row += tile * LANES;
      for (i64 token = 0; token < tokens; ++token, row += stride) {
        for (int at = 0; at < tiles * LANES; at += LINE_FLOATS) prefetch<L1>(row + at);
        prefetch<L1>(row + tiles * LANES - 1);  // NumPy's rows do not start on a cache line
      }
    };
    out.with_row(first, [&](const auto* row) BL_INLINE_LAMBDA { fetch(row, out.stride); });
    if (residual) fetch(residual[first], residual.stride);
  }

  // Tiles `begin` to `end` times the `tokens` of `x`. Token i has row_of(i) of the output.
  template <class RowOf>
  BL_INLINE void stream(i64 expert, i64 begin, i64 end, const u8* x, i64 tokens, Floats* sums, RowOf row_of) const {
    const i64 step = ceil_div(end - begin, codec->streams);
    for (i64 first = begin; first < begin + step; ++first) {
      const Tiles tiles = weights.select(first, end, step, expert);
      codec->multiply_tiles(sums, tiles, x, tokens);
      for (int tile = 0; tile < tiles.count; ++tile)
        for (i64 token = 0; token < tokens; ++token)
          finish(row_of(token), 1, first + tile * step, 1, sums + token * STREAMS + tile, STREAMS);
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
