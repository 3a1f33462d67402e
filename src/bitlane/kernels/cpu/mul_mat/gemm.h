// The GEMM's outer loops, which any codec's inner ones can run under.
#pragma once

#include "cpu/mul_mat/operands.h"

namespace bitlane {

// The tokens are cut into `token_parts`, which divides the count of tasks. `share_scales` is as for `encode`.
void mul_mat_gemm(Task task, i64 tokens, i64 token_parts, i64 share_scales, List<Product> products);

}  // namespace bitlane
