// mul_mat for many tokens. A task owns a range of panels for a range of tokens.
//
// A panel is expanded once, into L1, for all of the task's tokens. Their records for one slab of k stay in L2 for a
// band of panels, and so do that band's sums from one slab to the next. Each panel of a band prefetches its share of
// the next slab's records, and the next panel's weights arrive bit by bit while this one is multiplied.
#include "cpu/mul_mat/gemm.h"

namespace bitlane {
namespace {

struct Range {
  i64 begin, end;
};

BL_INLINE i64 panels_of(const Product& product) { return ceil_div<i64>(product.weights.tiles(), PANEL_TILES); }

// A lone last tile is taken twice: what scratch memory holds in its place might be subnormal, and slow.
BL_INLINE Tiles tiles_of_panel(const Weights& weights, i64 panel) {
  Tiles tiles = weights.select(panel * PANEL_TILES, lesser((panel + 1) * PANEL_TILES, weights.tiles()));
  tiles.count = PANEL_TILES;
  return tiles;
}

// A group is gemm_width tokens.
void multiply_band(const Product& product, Range panels, Range groups, i64 tokens, bool share_scales, void* scratch) {
  const Weights& weights = product.weights;
  const Codec& codec = *product.codec;
  const auto multiply =
      share_scales && codec.multiply_shared_panel ? codec.multiply_shared_panel : codec.multiply_panel;
  const i64 width = codec.gemm_width,
            group_bytes = lesser(codec.slab / RUN, weights.runs()) * width * codec.record_bytes;
  const i64 slab_bytes = ceil_div(tokens, width) * group_bytes;
  const u8* slab = product.records;
  for (i64 first = 0; first == 0 || first < weights.k; first += codec.slab, slab += slab_bytes) {
    const i64 count = lesser(codec.slab, weights.k - first);
    const bool last = first + count == weights.k;
    Floats* sums = static_cast<Floats*>(scratch) + PANEL_BYTES / sizeof(Floats);
    for (i64 panel = panels.begin; panel < panels.end; ++panel) {
      codec.expand(scratch, tiles_of_panel(weights, panel), first, count);

      // After a band's last panel comes its first again, with the next slab; or else the next band.
      const bool wraps = panel + 1 == panels.end;
      const Tiles next =
          tiles_of_panel(weights, wraps && !last ? panels.begin : lesser(panel + 1, panels_of(product) - 1));
      const i64 next_first = !wraps ? first : last ? 0 : first + count;
      const i64 next_count = lesser(codec.slab, weights.k - next_first);
      const u8* upcoming =
          (last ? product.records : slab + slab_bytes) + (panel - panels.begin) * group_bytes / BAND_PANELS;
      for (i64 group = groups.begin; group < groups.end; ++group, sums += width * PANEL_TILES) {
        const i64 token = group * width, real_tokens = lesser(width, tokens - token);
        weights.codec->fetch(next, next_first, next_count, {group - groups.begin, groups.end - groups.begin});
        if (last) product.expect(token, real_tokens, panel * PANEL_TILES, PANEL_TILES);
        multiply(
            {sums, scratch, slab + group * group_bytes, upcoming + group * group_bytes, count, real_tokens, !first});
        if (last) product.finish(token, real_tokens, panel * PANEL_TILES, PANEL_TILES, sums, PANEL_TILES);
      }
    }
  }
}

}  // namespace

void mul_mat_gemm(Task task, i64 tokens, i64 token_parts, i64 share_scales, List<Product> products) {
  const Task of_rows{task.index % (task.count / token_parts), task.count / token_parts};
  const Task of_tokens{task.index / of_rows.count, token_parts};
  for_share(of_rows, products, panels_of, [&](const Product& product, i64 begin, i64 end) {
    const i64 groups = ceil_div(tokens, product.codec->gemm_width);
    for (i64 band = begin; band < end; band += BAND_PANELS)
      multiply_band(product, {band, lesser(band + BAND_PANELS, end)}, {of_tokens.begin(groups), of_tokens.end(groups)},
                    tokens, share_scales, task.scratch);
  });
}

}  // namespace bitlane

BL_ENTRY(mul_mat_gemm, bitlane::mul_mat_gemm)
