// Normalizes and rotates queries into `out` and keys into the cache, and stores values. A task owns a run of tokens.
//
// Each of the three parts may have no heads, so this is also the kernel of rope and of store_cache.
#include "cpu/layers/norm.h"
#include "cpu/layers/rotary.h"

namespace bitlane {

template <class To>
struct Part {
  Heads<To> to;
  Heads<const float> from;
  i64 heads;
  const float* norm;
};

void prepare_attention(Task task, Part<float> q, Part<f16> k, Part<f16> v, Frequencies frequencies, const i32* position,
                       i64 tokens, i64 size, float eps) {
  Scratch scratch(task);
  Rotary rotary(frequencies, scratch);
  float* key = scratch.take(size);
  const auto prepare = [&](float* out, const float* x, const float* norm) {
    if (norm) rms_normalize(out, x, norm, size, eps);
    rotary.rotate(out, norm ? out : x, size);
  };
  for (i64 token = task.begin(tokens), end = task.end(tokens); token < end; ++token) {
    const i64 slot = *position + token;
    rotary.seek(slot);
    for (i64 head = 0; head < q.heads; ++head) prepare(q.to[token][head], q.from[token][head], q.norm);
    for (i64 head = 0; head < k.heads; ++head) {
      prepare(key, k.from[token][head], k.norm);
      convert_row(k.to[head][slot], key, size);
    }
    for (i64 head = 0; head < v.heads; ++head) convert_row(v.to[head][slot], v.from[token][head], size);
  }
}

}  // namespace bitlane

BL_ENTRY(prepare_attention, bitlane::prepare_attention)
