// Rotary position embedding: one token's cosines and sines, computed once for all its heads.
#pragma once

#include "cpu/layers/views.h"

namespace bitlane {

struct Frequencies {
  const float* data;
  i64 pairs, adjacent;
  float magnitude;
};

class Rotary {
 public:
  Rotary(Frequencies frequencies, Scratch& scratch)
      : pairs_(frequencies.pairs),
        adjacent_(frequencies.adjacent),
        magnitude_(frequencies.magnitude),
        angles_(adjacent_ ? 2 * pairs_ : pairs_),
        frequencies_(scratch.take(angles_)),
        cosines_(scratch.take(angles_)),
        sines_(scratch.take(angles_)) {
    // Adjacent pairs have an angle for each dimension. The first turns backwards, which negates its sine.
    for (i64 at = 0; at < angles_; ++at)
      frequencies_[at] = adjacent_ ? frequencies.data[at / 2] * (at % 2 ? 1 : -1) : frequencies.data[at];
  }

  void seek(i64 position) {
    for (i64 at = 0; at < angles_; at += LANES) {
      const Floats angle = load(frequencies_ + at) * float(position);
      const Doubles turns = __builtin_convertvector(angle, Doubles) * (1 / TURN);
      store(cosines_ + at, magnitude_ * cosine(turns));
      store(sines_ + at, magnitude_ * cosine(turns - 0.25));
    }
  }

  // `out` may be `x`.
  void rotate(float* out, const float* x, i64 size) const {
    for_each_vector(angles_, [&](i64 at, i64 count) BL_INLINE_LAMBDA {
      const Floats cosines = load(cosines_ + at), sines = load(sines_ + at), first = load(x + at, count);
      if (adjacent_) return store(out + at, first * cosines + swap_lanes<1>(first) * sines, count);
      const Floats second = load(x + pairs_ + at, count);
      store(out + at, first * cosines - second * sines, count);
      store(out + pairs_ + at, first * sines + second * cosines, count);
    });
    convert_row(out + 2 * pairs_, x + 2 * pairs_, size - 2 * pairs_);
  }

 private:
  using Doubles = Vector<double, LANES>;
  static constexpr double TURN = 6.283185307179586;

  // Whole turns are dropped in double precision, since a long context makes tens of thousands of them.
  static BL_INLINE Floats cosine(const Doubles& turns) {
    constexpr double ROUNDER = 0x1.8p52;  // adding it rounds to an integer
    const Floats fraction = __builtin_convertvector(turns - (turns + ROUNDER - ROUNDER), Floats);
    // cos(a) = sin(pi / 2 - |a|), whose series is good to 6e-8 within a quarter turn.
    const Floats x = (0.25f - abs(fraction)) * float(TURN), y = -x * x;
    return x * (1 + y * (1 / 6.f + y * (1 / 120.f + y * (1 / 5040.f + y * (1 / 362880.f + y * (1 / 39916800.f))))));
  }

  i64 pairs_;
  bool adjacent_;
  float magnitude_;
  i64 angles_;
  float *frequencies_, *cosines_, *sines_;
};

}  // namespace bitlane
