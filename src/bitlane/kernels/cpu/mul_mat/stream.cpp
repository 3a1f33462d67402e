// mul_mat for one token or a few: the weights stream by once, straight from memory. A task owns a range of tiles.
#include "cpu/mul_mat/operands.h"

namespace bitlane {
namespace {

void mul_mat_stream(Task task, i64 tokens, List<Product> products) {
  Floats* sums = static_cast<Floats*>(task.scratch);
  const auto tiles_of = [](const Product& product) { return product.weights.tiles(); };
  for_share(task, products, tiles_of, [&](const Product& product, i64 begin, i64 end) {
    for (i64 tile = begin; tile < end; ++tile) {
      product.weights.codec->multiply_tile(sums, product.weights.tile(tile), product.records, tokens);
      for (i64 token = 0; token < tokens; ++token) product.finish(token, tile, sums[token]);
    }
  });
}

}  // namespace
}  // namespace bitlane

BL_ENTRY(mul_mat_stream, bitlane::mul_mat_stream)
