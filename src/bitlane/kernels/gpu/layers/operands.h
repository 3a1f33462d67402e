// Strided operands, as backends/gpu/layers/operands.py passes them. Strides count elements.
// Each field of an argument takes 64 bits, but a stride uses 32, which makes an address one multiply-add.
#pragma once

#include "common/batch.h"
#include "gpu/math.h"

namespace bitlane {

// (rows, columns). An optional operand that is absent tests false.
template <class T>
struct Rows {
  T* data;
  alignas(8) int stride;

  BL_INLINE T* operator[](int row) const { return data + i64(row) * stride; }
  BL_INLINE explicit operator bool() const { return data; }
};

// (rows, heads, head size), or any other stack of matrices.
template <class T>
struct Heads {
  T* data;
  alignas(8) int outer_stride;
  alignas(8) int stride;

  BL_INLINE Rows<T> operator[](int outer) const { return {data + i64(outer) * outer_stride, stride}; }
  BL_INLINE explicit operator bool() const { return data; }
};

// COUNT neighbours, aligned to their size, in one access.
template <int COUNT, class T>
BL_INLINE Pack<T, COUNT> load(const T* from) {
  return *reinterpret_cast<const Pack<T, COUNT>*>(from);
}

template <int COUNT, class T>
BL_INLINE void store(T* to, Pack<T, COUNT> values) {
  *reinterpret_cast<Pack<T, COUNT>*>(to) = values;
}

}  // namespace bitlane
