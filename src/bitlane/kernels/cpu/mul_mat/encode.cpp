// The activation, rms_norm(x) * curve(gate), as the records that each weight's codec takes. A task owns whole tokens.
#include "cpu/layers/curves.h"
#include "cpu/layers/norm.h"
#include "cpu/mul_mat/operands.h"

namespace bitlane {
namespace {

struct Activation {
  FloatRows x;
  Rows<const float> gate;
  const float* norm;
  i64 tokens, k, norm_size;
  float eps;
  Curve curve;

  void compute(float* row, i64 token) const {
    x.with_row(token, [&](const auto* from) { convert_row(row, from, k); });
    for (i64 at = 0; norm && at < k; at += norm_size) rms_normalize(row + at, row + at, norm, norm_size, eps);
    if (!gate) return;
    for_each_vector(k, [&](i64 at, i64 count) BL_INLINE_LAMBDA {
      store(row + at, load(row + at, count) * curved(curve, load(gate[token] + at, count)), count);
    });
  }
};

struct Encoding {
  const Codec* codec;
  u8* records;
  i64 width, slab_runs;

  void write(i64 token, i64 groups, const float* row, i64 runs, bool share_scales) const {
    for (i64 first = 0; first < runs; first += slab_runs) {
      const i64 index = (first * groups + token / width * slab_runs) * width + token % width;
      codec->encode(records + index * codec->record_bytes, row + first * RUN, lesser(slab_runs, runs - first), width,
                    share_scales);
    }
  }
};

// `staging` has a row of whole runs for each task. The last token is repeated to fill the last width.
void encode(Task task, Activation activation, Rows<float> staging, i64 share_scales, List<Encoding> encodings) {
  const i64 tokens = activation.tokens, runs = ceil_div<i64>(activation.k, RUN);
  float* row = staging[task.index];
  for (i64 at = activation.k; at < runs * RUN; ++at) row[at] = 0;
  for (i64 token = task.begin(tokens); token < task.end(tokens); ++token) {
    activation.compute(row, token);
    for (const Encoding& encoding : encodings) {
      const i64 groups = ceil_div(tokens, encoding.width),
                end = token + 1 < tokens ? token + 1 : groups * encoding.width;
      for (i64 slot = token; slot < end; ++slot) encoding.write(slot, groups, row, runs, share_scales);
    }
  }
}

}  // namespace
}  // namespace bitlane

BL_ENTRY(encode, bitlane::encode)
