// mul_mat for one token or a few: the weights stream by once, straight from memory. A task owns a range of tiles.
#include "cpu/mul_mat/operands.h"

namespace bitlane {
namespace {

void mul_mat_stream(Task task, i64 tokens, List<Product> products) {
  Floats* sums = static_cast<Floats*>(task.scratch);
  const auto tiles_of = [](const Product& product) { return product.weights.tiles(); };
  for_share(task, products, tiles_of, [&](const Product& product, i64 begin, i64 end) {
    product.stream(0, begin, end, product.records, tokens, sums, [](i64 token) { return token; });
  });
}

}  // namespace
}  // namespace bitlane

BL_ENTRY(mul_mat_stream, bitlane::mul_mat_stream)
