// What the matrix products take besides weights. Each struct is a tuple of 64-bit fields in the plan.
#pragma once

#include "gpu/math.h"

namespace bitlane {

using Floats = Pack<float, 8>;

BL_INLINE float not_a_number() { return bit_cast<float>(0x7FC00000); }

// Eight values, of which only the first `count` exist. The others read as zero.
template <class T>
BL_INLINE Pack<T, 8> load_eight(const T* from, int count) {
  if (count >= 8 && u64(from) % alignof(Pack<T, 8>) == 0) return *reinterpret_cast<const Pack<T, 8>*>(from);
  Pack<T, 8> values;
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] = i < count ? from[i] : T{};
  return values;
}

template <class T>
BL_INLINE Floats to_floats(const Pack<T, 8>& values) {
  Floats floats;
#pragma unroll
  for (int i = 0; i < 8; ++i) floats[i] = to_float(values[i]);
  return floats;
}

BL_INLINE Floats to_floats(const Pack<F8_E4M3, 8>& values) {
  Floats floats;
#pragma unroll
  for (int i = 0; i < 8; ++i) floats[i] = unpack_pair<f16>(widen_float8(bit_cast<Pack<u16, 4> >(values)[i / 2]), i % 2);
  return floats;
}

template <class T>
BL_INLINE void store_eight(T* to, const Floats& values, int count) {
  if (count >= 8 && u64(to) % 16 == 0) {
    if constexpr (is_same<T, f32>) {
      *reinterpret_cast<Floats*>(to) = values;
    } else {
      Pack<u32, 4> pairs;
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
      *reinterpret_cast<Pack<u32, 4>*>(to) = pairs;
    }
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      if (i < count) to[i] = from_float<T>(values[i]);
  }
}

// A matrix with dense rows, or an absent one. Its type is known only at run time, which spares many instances.
struct Rows {
  u8* bytes;
  i64 stride, type;  // the type is 0 for f32, 1 for f16 and 2 for bf16

  BL_INLINE explicit operator bool() const { return bytes; }

  // Calls `use` with a pointer of the right type.
  template <class Use>
  BL_INLINE auto at(int row, int column, Use use) const {
    u8* start = bytes + row * stride;
    if (type == 0) return use(reinterpret_cast<f32*>(start) + column);
    if (type == 1) return use(reinterpret_cast<f16*>(start) + column);
    return use(reinterpret_cast<bf16*>(start) + column);
  }

  BL_INLINE float get(int row, int column) const {
    return at(row, column, [](auto* from) { return to_float(*from); });
  }

  BL_INLINE void set(int row, int column, float value) const {
    at(row, column, [=]<class T>(T* to) { *to = from_float<T>(value); });
  }

  BL_INLINE Floats get_eight(int row, int column, int width) const {
    return at(row, column, [=](auto* from) { return to_floats(load_eight(from, width - column)); });
  }

  BL_INLINE void set_eight(int row, int column, int width, const Floats& values) const {
    at(row, column, [&](auto* to) { store_eight(to, values, width - column); });
  }
};

// The same with a known type, and rows that are 16-byte aligned and whole runs of eight. Past the end, the last run
// repeats, which does no harm where the weights are padded with zeros.
template <class T>
struct AlignedRows : Rows {
  static BL_INLINE Floats eight(const T* row, int column, int width) {
    const Pack<T, 8> values = *reinterpret_cast<const Pack<T, 8>*>(row + u32(lesser(column, width - 8)));
    return to_floats(values);
  }

  BL_INLINE Floats get_eight(int row, int column, int width) const {
    return eight(reinterpret_cast<const T*>(bytes + row * stride), column, width);
  }

  BL_INLINE void prefetch(int row, int column) const { prefetch_to_l2(bytes + row * stride + column * sizeof(T)); }
};

struct Norm {
  const float* norm;  // its weights, or null
  i64 k;
  i64 head;  // the run of values that is normalized by itself, a power of two from 8 to 256; 0 for the whole row
  alignas(8) float eps;

  BL_INLINE bool normalizes_rows() const { return norm && !head; }

  // The product is linear, so a whole row's norm can wait until its end.
  BL_INLINE float row_factor(float squares) const {
    return normalizes_rows() ? fast_rsqrt(fmaf(squares, fast_reciprocal(int(k)), eps)) : 1;
  }
};

// rms_norm(x) * curve(gate), where those are given.
template <class Matrix = Rows>
struct Activation : Norm {
  Matrix x, gate;
  Curve curve;

  // The norm's weights are cold at every use.
  BL_INLINE void prefetch_norm() const {
    constexpr int LINE = 128 / sizeof(float);
#pragma unroll 1
    for (int i = threadIdx.x * LINE; norm && i < int(head ? head : k); i += blockDim.x * LINE) prefetch_to_l2(norm + i);
  }

  // Safe before the wait: whatever the previous kernel still writes goes through L2 as well.
  BL_INLINE void prefetch(int row, int column) const {
    if (column >= int(k)) return;
    x.prefetch(row, column);
    if (gate) gate.prefetch(row, column);
  }

  BL_INLINE int norm_column(int column) const { return head ? column & (int(head) - 1) : column; }

  // Eight values from `first`, lacking row_factor. The lanes of a warp ask for 256 in a row.
  BL_INLINE Floats eight(int row, int first, float& squares) const {
    return activated(x.get_eight(row, first, k), row, first, squares);
  }

  // The same, given those of x.
  BL_INLINE Floats activated(Floats values, int row, int first, float& squares) const {
    Floats gates;
    if (gate) gates = gate.get_eight(row, first, k);
    if (norm) {
      const Floats weights = is_same<Matrix, Rows> ? load_eight(norm + norm_column(first), int(k) - first)
                                                   : AlignedRows<f32>::eight(norm, norm_column(first), k);
      float mine = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) mine = fmaf(values[i], values[i], mine), values[i] *= weights[i];
      if (first < int(k)) squares += mine;
      if (head) {
        for (int lanes = 1; lanes < int(head) / 8; lanes *= 2) mine += shuffle_xor(mine, lanes);
        const float factor = first < int(k) ? fast_rsqrt(fmaf(mine, fast_reciprocal(int(head)), eps)) : 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] *= factor;
      }
    }
    if (gate && curve == Curve::silu) {
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] *= silu(gates[i]);
    } else if (gate) {
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] *= curved(curve, gates[i]);
    }
    return values;
  }
};

// After the last tile of a stack of packed matrices come their rows' ranges (exact.h), this many bytes for each.
BL_INLINE int ranges_each(int rows) { return (rows + 15) & -16; }

// A weight and its out.
struct Product {
  const u8* weights;
  i64 rows, row_stride, expert_stride;  // strides are in bytes; packed weights count whole rows of tiles
  Rows out;

  BL_INLINE const u8* ranges(int experts, int expert) const {
    return weights + experts * expert_stride + i64(expert) * ranges_each(rows);
  }
};

// The weights of one type that share an activation. They take the launch's blocks in turn, along x.
struct Products {
  static constexpr int MOST = 4;
  i64 constant;  // no kernel writes the weights, so they may be read before the wait
  i64 first_blocks[MOST + 1];
  Product of[MOST];
  Rows residual;

  struct Place {
    const Product& product;
    u32 block, blocks;  // this one's number among the product's
  };

  BL_INLINE u32 blocks() const { return first_blocks[MOST]; }

  BL_INLINE Place place(int index, u32 block) const {
    return {of[index], block - u32(first_blocks[index]), u32(first_blocks[index + 1] - first_blocks[index])};
  }

  BL_INLINE Place of_block(u32 block) const {
    int index = 0;
#pragma unroll
    for (int i = 1; i < MOST; ++i) index += block >= u32(first_blocks[i]);
    return place(index, block);
  }

  BL_INLINE Place of_this_block() const { return of_block(blockIdx.x); }
};

// A pair is a token with one of its experts, and has a row of out. Without ids, a pair is a token.
struct Routing {
  const i32* ids;
  i64 experts, pairs_per_x;

  BL_INLINE int x_row(int pair) const { return ids ? pair / int(pairs_per_x) : pair; }
  BL_INLINE int expert(int pair) const { return ids ? static_cast<const volatile i32*>(ids)[pair] : 0; }
  BL_INLINE bool knows(int expert) const { return u32(expert) < u32(experts); }
  BL_INLINE int known_or_first(int expert) const { return knows(expert) ? expert : 0; }
};

}  // namespace bitlane
