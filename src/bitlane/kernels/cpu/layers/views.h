// Float operands as plans pass them: an address, and the strides of the outer axes in elements. Rows are dense.
// An operand that is absent has a null address.
#pragma once

#include "common/batch.h"
#include "cpu/vector.h"

namespace bitlane {

template <class T>
struct Rows {
  T* data;
  i64 stride;

  BL_INLINE T* operator[](i64 row) const { return data + row * stride; }
  BL_INLINE explicit operator bool() const { return data; }
};

// (rows, heads, head size), or any other stack of matrices.
template <class T>
struct Heads {
  T* data;
  i64 outer_stride, stride;

  BL_INLINE Rows<T> operator[](i64 outer) const { return {data + outer * outer_stride, stride}; }
  BL_INLINE explicit operator bool() const { return data; }
};

constexpr i64 LINE_FLOATS = 16;  // a cache line, and a multiple of every vector

BL_INLINE constexpr i64 whole_lines(i64 floats) { return ceil_div(floats, LINE_FLOATS) * LINE_FLOATS; }

// Calls visit(at, count) for each vector of a row. In all but the last, count is a constant and costs nothing.
template <class Visit>
BL_INLINE void for_each_vector(i64 size, Visit visit) {
  i64 at = 0;
  for (; at + LANES <= size; at += LANES) visit(at, LANES);
  if (at < size) visit(at, size - at);
}

template <class To, class From>
BL_INLINE void convert_row(To* to, const From* from, i64 size) {
  for_each_vector(size, [&](i64 at, i64 count) BL_INLINE_LAMBDA { store(to + at, load(from + at, count), count); });
}

// The hardware does not foresee a jump from one short row to the next.
BL_INLINE void prefetch_row(const float* row, i64 size) {
  for (i64 at = 0; at < size; at += LINE_FLOATS) __builtin_prefetch(row + at);
}

// Hands out the thread's scratch memory in whole cache lines.
class Scratch {
 public:
  explicit Scratch(const Task& task) : next_(static_cast<float*>(task.scratch)) {}

  template <class T = float>
  T* take(i64 count) {
    T* taken = reinterpret_cast<T*>(next_);
    next_ += whole_lines(count * sizeof(T) / sizeof(float));
    return taken;
  }

 private:
  float* next_;
};

}  // namespace bitlane
