// Products of small matrices by a warp.
//
// Matrices are spread over a warp in 8 x 8 pieces. Of each piece, lane 4r + c holds row r, columns 2c and 2c + 1.
#pragma once

#include "gpu/intrinsics/floats.h"
#include "gpu/intrinsics/integers.h"
#include "gpu/intrinsics/memory.h"
#include "gpu/intrinsics/warps.h"

namespace bitlane {

#if !BL_PTX
// The twin of the two below, from a dot product of two words.
template <class Sum, class Dot>
BL_INLINE void mma_by_dots(Sum (&sums)[4], const u32 (&a)[4], const u32 (&b)[2], Dot dot) {
  const Gathered<Pack<u32, 6> > all({a[0], a[1], a[2], a[3], b[0], b[1]});
  const int row = lane_index() / 4, column = lane_index() % 4 * 2;
#pragma unroll 1  // or the compiler keeps every fetched word for the next product, and spills
  for (int holder = 0; holder < 4; ++holder) {
    const Pack<u32, 6> left = all[4 * row + holder];
#pragma unroll
    for (int next = 0; next < 2; ++next) {
      const Pack<u32, 6> right = all[4 * (column + next) + holder];
#pragma unroll
      for (int piece = 0; piece < 4; ++piece) {
        Sum& sum = sums[piece % 2 * 2 + next];
        sum = dot(left[piece], right[4 + piece / 2], sum);
      }
    }
  }
}
#endif

// sums (16 x 8) += a (16 x 16) times the transpose of b (8 x 16), in f16 or bf16.
// a[0..3] are the pieces top left, bottom left, top right, bottom right; b[0..1] are left and right;
// sums[0..1] is the top piece and sums[2..3] the bottom one.
template <class Half = f16>
BL_INLINE void mma_16x8x16(float (&sums)[4], const u32 (&a)[4], const u32 (&b)[2]) {
#if BL_PTX >= 80
#define BL_MMA(type)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (is_same<Half, f16>) BL_MMA("f16");
  if constexpr (is_same<Half, bf16>) BL_MMA("bf16");
#undef BL_MMA
#elif BL_PTX
  static_assert(is_same<Half, f16>, "sm_75 has no bf16");
  for (int side = 0; side < 2; ++side)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[2 * side]), "r"(a[2 * side + 1]), "r"(b[side]));
#elif defined(__HIP__)
  static_assert(is_same<Half, f16>);
  mma_by_dots(sums, a, b, [](u32 left, u32 right, float sum) {
    return __builtin_amdgcn_fdot2(bit_cast<HalfPair>(left), bit_cast<HalfPair>(right), sum, false);
  });
#else
  struct Pieces {
    float a[4][2], b[2][2];
  } mine;
  for (int which = 0; which < 2; ++which) {
    for (int piece = 0; piece < 4; ++piece) mine.a[piece][which] = unpack_pair<Half>(a[piece], which);
    for (int piece = 0; piece < 2; ++piece) mine.b[piece][which] = unpack_pair<Half>(b[piece], which);
  }
  const Gathered<Pieces> all(mine);
  const int row = lane_index() / 4, column = lane_index() % 4 * 2;
  for (int holder = 0; holder < 4; ++holder) {
    const Pieces left = all[4 * row + holder];
    for (int next = 0; next < 2; ++next) {
      const Pieces right = all[4 * (column + next) + holder];
      for (int bottom = 0; bottom < 2; ++bottom)
        for (int k = 0; k < 4; ++k)
          sums[2 * bottom + next] += left.a[k / 2 * 2 + bottom][k % 2] * right.b[k / 2][k % 2];
    }
  }
#endif
}

// The same for signed bytes, of which a lane holds four in each piece of a (16 x 32) and b (8 x 32).
BL_INLINE void mma_16x8x32(int (&sums)[4], const u32 (&a)[4], const u32 (&b)[2]) {
#if BL_PTX >= 80
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#elif BL_PTX
  for (int piece = 0; piece < 4; ++piece)
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+r"(sums[piece % 2 * 2]), "+r"(sums[piece % 2 * 2 + 1])
        : "r"(a[piece]), "r"(b[piece / 2]));
#else
  mma_by_dots(sums, a, b, [](u32 left, u32 right, int sum) { return dot4(left, right, sum); });
#endif
}

// Loads four pieces of 16-bit elements from shared memory, each transposed if asked.
// Lane 8p + r gives the 16-byte aligned address of row r of piece p.
template <bool TRANSPOSED = false>
BL_INLINE void load_pieces(u32 (&pieces)[4], const void* row) {
#if BL_PTX
#define BL_LDMATRIX(modifier)                                                                 \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(pieces[0]), "=r"(pieces[1]), "=r"(pieces[2]), "=r"(pieces[3])           \
               : "r"(shared_address(row))                                                     \
               : "memory")
  if constexpr (TRANSPOSED) BL_LDMATRIX(".trans");
  if constexpr (!TRANSPOSED) BL_LDMATRIX("");
#undef BL_LDMATRIX
#elif defined(__HIP__)
  // Lanes trade the addresses, which have 32 bits, and each reads its own elements.
  using Row = const u16 __attribute__((address_space(3)))*;
  const Gathered<Row> rows((Row)row);
  const int r = lane_index() / 4, c = lane_index() % 4 * 2;
#pragma unroll
  for (int p = 0; p < 4; ++p)
    pieces[p] = TRANSPOSED ? rows[8 * p + c][r] | u32(rows[8 * p + c + 1][r]) << 16
                           : *(const u32 __attribute__((address_space(3)))*)(rows[8 * p + r] + c);
#else
  const Gathered<Pack<u16, 8> > rows(*static_cast<const Pack<u16, 8>*>(row));
  const int r = lane_index() / 4, c = lane_index() % 4 * 2;
  for (int p = 0; p < 4; ++p)
    pieces[p] = TRANSPOSED ? rows[8 * p + c][r] | u32(rows[8 * p + c + 1][r]) << 16
                           : rows[8 * p + r][c] | u32(rows[8 * p + r][c + 1]) << 16;
#endif
}

}  // namespace bitlane
