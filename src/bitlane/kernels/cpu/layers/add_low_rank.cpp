// base + x @ factor. A task owns a run of columns, and takes a strip of them through all the tokens, so that the
// strip's part of the factor stays in L1.
#include "cpu/layers/views.h"

namespace bitlane {

constexpr i64 STRIP = 256;
constexpr int CHAINS = 4;  // of sums, to hide the latency of each; the rank is a multiple of it

void add_low_rank(Task task, Rows<float> out, Rows<const float> base, Rows<const float> x, Rows<const float> factor,
                  Rows<const float> residual, i64 tokens, i64 width, i64 rank) {
  const i64 lines = ceil_div(width, LINE_FLOATS), end = lesser(task.end(lines) * LINE_FLOATS, width);
  for (i64 first = task.begin(lines) * LINE_FLOATS; first < end; first += STRIP)
    for (i64 token = 0; token < tokens; ++token)
      for_each_vector(lesser(STRIP, end - first), [&](i64 at, i64 count) BL_INLINE_LAMBDA {
        const i64 column = first + at;
        Floats sums[CHAINS] = {load(base[token] + column, count)};
        if (residual) sums[1] = load(residual[token] + column, count);
        for (i64 r = 0; r < rank; r += CHAINS)
          for (int i = 0; i < CHAINS; ++i) sums[i] += x[token][r + i] * load(factor[r + i] + column, count);
        store(out[token] + column, (sums[0] + sums[1]) + (sums[2] + sums[3]), count);
      });
}

}  // namespace bitlane

BL_ENTRY(add_low_rank, bitlane::add_low_rank)
