// What gpu-sim runs where a GPU calls its BLAS: out = x @ weight.T, or out += it. A task owns rows of out.
#include "common/entry.h"

namespace bitlane::sim {

struct Matrix {
  u8* bytes;
  i64 row_stride, type;  // the type is 0 for f32, 1 for f16 and 2 for bf16

  template <class T>
  T& at(i64 row, i64 column) const {
    return reinterpret_cast<T*>(bytes + row * row_stride)[column];
  }

  float get(i64 row, i64 column) const {
    return type == 0   ? at<f32>(row, column)
           : type == 1 ? to_float(at<f16>(row, column))
                       : to_float(at<bf16>(row, column));
  }

  void set(i64 row, i64 column, float value) const {
    if (type == 0) at<f32>(row, column) = value;
    if (type == 1) at<f16>(row, column) = from_float<f16>(value);
    if (type == 2) at<bf16>(row, column) = from_float<bf16>(value);
  }
};

void gemm(Task task, Matrix out, Matrix weight, Matrix x, i64 tokens, i64 rows, i64 k, i64 accumulate) {
  for (i64 token = task.begin(tokens); token < task.end(tokens); ++token) {
    for (i64 row = 0; row < rows; ++row) {
      float sum = accumulate ? out.get(token, row) : 0;
      for (i64 i = 0; i < k; ++i) sum += x.get(token, i) * weight.get(row, i);
      out.set(token, row, sum);
    }
  }
}

}  // namespace bitlane::sim

BL_ENTRY(gemm, bitlane::sim::gemm)
