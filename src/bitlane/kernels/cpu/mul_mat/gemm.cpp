// mul_mat for many tokens. A task owns a range of panels for a range of tokens.
//
// A panel is expanded once, into L1, for all of the task's tokens. Their records for one slab of k stay in L2 for a
// band of panels, and so do that band's sums from one slab to the next.
#include "cpu/mul_mat/operands.h"

namespace bitlane {
namespace {

constexpr i64 BAND_PANELS = 128 / (PANEL_TILES * LANES);

// Panels `begin` to `end` times the groups of gemm_width tokens from `first_group` to `end_group`.
void multiply_band(const Product& product, i64 begin, i64 end, i64 first_group, i64 end_group, i64 tokens,
                   void* scratch) {
  const Weights& weights = product.weights;
  const Codec& codec = *weights.codec;
  const i64 width = codec.gemm_width, run_bytes = width * codec.record_bytes, group_bytes = weights.runs() * run_bytes;
  void* panel = scratch;
  for (i64 first = 0; first == 0 || first < weights.k; first += codec.slab) {
    const i64 count = lesser(codec.slab, weights.k - first);
    const bool last = first + count == weights.k;
    Floats* sums = static_cast<Floats*>(scratch) + PANEL_BYTES / sizeof(Floats);
    for (i64 tile = begin * PANEL_TILES; tile < end * PANEL_TILES; tile += PANEL_TILES) {
      Tiles tiles = weights.select(tile, lesser(tile + PANEL_TILES, weights.tiles()));
      const int real_tiles = std::exchange(tiles.count, PANEL_TILES);
      // A lone last tile is taken twice: what the scratch memory holds might be subnormal, and slow.
      if (real_tiles == 1) tiles.bytes[1] = tiles.bytes[0], tiles.rows[1] = tiles.rows[0];
      codec.expand(panel, tiles, first, count);
      for (i64 group = first_group; group < end_group; ++group, sums += width * PANEL_TILES) {
        const i64 finished = last ? lesser(width, tokens - group * width) : 0;
        for (i64 token = 0; token < finished; ++token) product.expect(group * width + token, tile, PANEL_TILES);
        const u8* records = product.records + group * group_bytes + first / RUN * run_bytes;
        codec.multiply_panel(sums, panel, records, group_bytes, count, first == 0);
        for (i64 token = 0; token < finished; ++token)
          for (int position = 0; position < real_tiles; ++position)
            product.finish(group * width + token, tile + position, sums[token * PANEL_TILES + position]);
      }
    }
  }
}

void mul_mat_gemm(Task task, i64 tokens, i64 token_parts, List<Product> products) {
  const Task of_rows{task.index % (task.count / token_parts), task.count / token_parts};
  const Task of_tokens{task.index / of_rows.count, token_parts};
  const auto panels_of = [](const Product& product) { return ceil_div<i64>(product.weights.tiles(), PANEL_TILES); };
  for_share(of_rows, products, panels_of, [&](const Product& product, i64 begin, i64 end) {
    const i64 groups = ceil_div(tokens, product.weights.codec->gemm_width);
    for (i64 band = begin; band < end; band += BAND_PANELS)
      multiply_band(product, band, lesser(band + BAND_PANELS, end), of_tokens.begin(groups), of_tokens.end(groups),
                    tokens, task.scratch);
  });
}

}  // namespace
}  // namespace bitlane

BL_ENTRY(mul_mat_gemm, bitlane::mul_mat_gemm)
