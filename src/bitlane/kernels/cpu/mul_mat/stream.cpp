// mul_mat for one token or a few: the weights stream by once, straight from memory. A task owns a range of tiles.
#include "cpu/mul_mat/operands.h"

namespace bitlane {
namespace {

// The records are in groups of `width` tokens, and the weights stream by once for each group.
void mul_mat_stream(Task task, i64 tokens, i64 width, List<Product> products) {
  Floats* sums = static_cast<Floats*>(task.scratch);
  const auto tiles_of = [](const Product& product) { return product.weights.tiles(); };
  for_share(task, products, tiles_of, [&](const Product& product, i64 begin, i64 end) {
    for (i64 first = 0; first < tokens; first += width) {
      const u8* records = product.records + first * product.weights.runs() * product.codec->record_bytes;
      // The last group ends in copies of the last token, which all write the same to its row.
      product.stream(0, begin, end, records, width, sums, [&](i64 token) { return lesser(first + token, tokens - 1); });
    }
  });
}

}  // namespace
}  // namespace bitlane

BL_ENTRY(mul_mat_stream, bitlane::mul_mat_stream)
