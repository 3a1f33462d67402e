// Every vendor intrinsic that a kernel may use, each with a portable twin.
//
// BL_ARCH is the NVIDIA architecture that the plan was made for (75 for sm_75), and 0 for other vendors. BL_PTX says
// that PTX is understood here. gpu-sim (BL_SIM) runs the twins. Warps have 32 lanes, which must all take part in
// a warp-wide operation.
#pragma once

#include "common/numbers.h"
#include "common/swar.h"

#ifdef __CUDA_ARCH__
#define BL_PTX BL_ARCH
#else
#define BL_PTX 0
#endif

// In place of __launch_bounds__, for a kernel that must leave registers for its neighbours in the stream.
#if BL_PTX
#define BL_REGISTERS(...) __maxnreg__((__VA_ARGS__))
#else
#define BL_REGISTERS(...) __launch_bounds__(1024)
#endif

namespace bitlane {

constexpr int WARP = 32;

// COUNT values that move to and from memory in one access.
template <class T, int COUNT>
struct alignas(COUNT * sizeof(T) < 16 ? COUNT * sizeof(T) : 16) Pack {
  T at[COUNT];

  BL_INLINE T& operator[](int i) { return at[i]; }
  BL_INLINE const T& operator[](int i) const { return at[i]; }
};

// ---- Launch order

// A kernel may start while the one before it still runs. Until this returns it may read constant weights, and touch
// nothing else in global memory. Every kernel must call it, in every block.
BL_INLINE void wait_for_previous_kernel() {
#if BL_PTX >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start its prologue, once every block has called this or finished.
BL_INLINE void release_next_kernel() {
#if BL_PTX >= 90
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// ---- Memory

template <class T>
BL_INLINE T* dynamic_shared() {
#ifdef BL_SIM
  return static_cast<T*>(sim::bl_sim_current().dynamic_shared);
#else
  if constexpr (alignof(T) > 16) {
    extern __shared__ __attribute__((aligned(1024))) u8 aligned_shared_bytes[];
    return reinterpret_cast<T*>(aligned_shared_bytes);
  } else {
    extern __shared__ Pack<u32, 4> shared_bytes[];
    return reinterpret_cast<T*>(shared_bytes);
  }
#endif
}

#if BL_PTX
BL_INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }
#endif

// For data that no running kernel writes, and that is read once: it takes no room in L1.
template <class T>
BL_INLINE T load_streaming(const T* from) {
#if BL_PTX
  if constexpr (sizeof(T) == 16) {
    Pack<u32, 4> v;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])
                 : "l"(from));
    return bit_cast<T>(v);
  } else if constexpr (sizeof(T) == 8) {
    Pack<u32, 2> v;
    asm volatile("ld.global.nc.L1::no_allocate.v2.u32 {%0, %1}, [%2];" : "=r"(v[0]), "=r"(v[1]) : "l"(from));
    return bit_cast<T>(v);
  } else if constexpr (sizeof(T) == 4) {
    u32 v;
    asm volatile("ld.global.nc.L1::no_allocate.u32 %0, [%1];" : "=r"(v) : "l"(from));
    return bit_cast<T>(v);
  } else
#endif
    return *from;
}

// Asks for the 128-byte line at `address`.
BL_INLINE void prefetch_to_l2(const void* address) {
#if BL_PTX
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// Starts copying 16 aligned bytes from global to shared memory, or 16 zeros if not `valid`.
BL_INLINE void copy_async(void* shared, const void* global, bool valid = true) {
#if BL_PTX >= 80
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(valid ? 16 : 0)
               : "memory");
#elif defined(BL_SIM) && BL_ARCH >= 80
  sim::bl_sim_copy_later(shared, global, valid ? 16 : 0, valid ? 0 : 16);
#else
  *static_cast<Pack<u32, 4>*>(shared) = valid ? *static_cast<const Pack<u32, 4>*>(global) : Pack<u32, 4>{};
#endif
}

// The same if `wanted`, with no branch, and nothing at all if not.
BL_INLINE void copy_async_if(bool wanted, void* shared, const void* global) {
#if BL_PTX >= 80
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(
                   shared_address(shared)),
               "l"(global), "r"(u32(wanted))
               : "memory");
#else
  if (wanted) copy_async(shared, global);
#endif
}

// Closes a group of this thread's copies.
BL_INLINE void commit_copies() {
#if BL_PTX >= 80
  asm volatile("cp.async.commit_group;" ::: "memory");
#elif defined(BL_SIM)
  sim::bl_sim_commit_copies();
#endif
}

// Waits for all of this thread's groups but the newest GROUPS_LEFT.
template <int GROUPS_LEFT>
BL_INLINE void wait_for_copies() {
#if BL_PTX >= 80
  asm volatile("cp.async.wait_group %0;" ::"n"(GROUPS_LEFT) : "memory");
#elif defined(BL_SIM)
  sim::bl_sim_wait_for_copies(GROUPS_LEFT);
#endif
}

// Returns the old value.
BL_INLINE int atomic_add(int* counter, int amount) {
#ifdef BL_SIM
  return __atomic_fetch_add(counter, amount, __ATOMIC_SEQ_CST);
#else
  return atomicAdd(counter, amount);
#endif
}

// The same in global memory, where it also publishes this thread's earlier writes and receives those of earlier
// callers.
BL_INLINE int atomic_add_ordered(int* counter, int amount) {
#if BL_PTX
  asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], %0;" : "+r"(amount) : "l"(counter) : "memory");
  return amount;
#else
  return __atomic_fetch_add(counter, amount, __ATOMIC_ACQ_REL);
#endif
}

// ---- Warps

// Blocks are one-dimensional, or their x is a multiple of WARP.
BL_INLINE int lane_index() { return threadIdx.x % WARP; }

#if !BL_PTX
// Every lane's value, for the twins of warp-wide instructions.
template <class T>
struct Gathered {
#ifdef BL_SIM
  const sim::Offers& offers;

  BL_INLINE Gathered(const T& mine) : offers(sim::bl_sim_exchange(&mine, sizeof mine)) {}
  BL_INLINE T operator[](int lane) const { return *reinterpret_cast<const T*>(offers.of_lane[lane]); }
#endif
};
#endif

BL_INLINE void sync_warp() {
#if BL_PTX
  __syncwarp();
#else
  Gathered<int>(0);
#endif
}

// The 32-bit `value` of another lane.
template <class T>
BL_INLINE T shuffle(T value, int from_lane) {
#if BL_PTX
  return __shfl_sync(~0u, value, from_lane);
#else
  return Gathered<T>(value)[from_lane & (WARP - 1)];
#endif
}

template <class T>
BL_INLINE T shuffle_xor(T value, int lane_mask) {
#if BL_PTX
  return __shfl_xor_sync(~0u, value, lane_mask);
#else
  return shuffle(value, lane_index() ^ lane_mask);
#endif
}

// In a one-dimensional block. The shuffle tells the compiler that all lanes agree, so it uses uniform registers.
BL_INLINE int warp_index() { return shuffle(int(threadIdx.x / WARP), 0); }

// Bit n is lane n's `vote`.
BL_INLINE u32 ballot(bool vote) {
#if BL_PTX
  return __ballot_sync(~0u, vote);
#else
  const Gathered<u32> votes(vote);
  u32 mask = 0;
  for (int lane = 0; lane < WARP; ++lane) mask |= votes[lane] << lane;
  return mask;
#endif
}

BL_INLINE u32 warp_max_unsigned(u32 value) {
#if BL_PTX >= 80
  return __reduce_max_sync(~0u, value);
#else
  for (int mask = WARP / 2; mask; mask /= 2) value = greater(value, shuffle_xor(value, mask));
  return value;
#endif
}

// ---- Integers

BL_INLINE int count_bits(u32 word) {
#if BL_PTX
  return __popc(word);
#else
  return __builtin_popcount(word);
#endif
}

// sum + the dot product of four signed bytes.
BL_INLINE int dot4(u32 a, u32 b, int sum) {
#if BL_PTX
  asm("dp4a.s32.s32 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(sum));
#else
  for (int shift = 0; shift < 32; shift += 8) sum += i8(a >> shift) * i8(b >> shift);
#endif
  return sum;
}

// sum + factor * item `index` of a word of u8, u16 or i16, for a factor under 256. As a dot product it is one
// instruction, and leaves the logic unit, which decoding keeps busy, alone.
template <class Item>
BL_INLINE u32 add_item(u32 sum, u32 word, int index, u32 factor) {
#if BL_PTX
  u32 result;
#define BL_DOT(name, a, b) asm(name " %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(sum))
  if constexpr (is_same<Item, u8>) BL_DOT("dp4a.u32.u32", word, factor << 8 * index);
  if constexpr (is_same<Item, u16>) BL_DOT("dp2a.lo.u32.u32", word, factor << 8 * index);
  if constexpr (is_same<Item, i16>) BL_DOT("dp2a.lo.s32.u32", word, factor << 8 * index);
#undef BL_DOT
  return result;
#else
  return sum + factor * Item(word >> 8 * sizeof(Item) * index);
#endif
}

// Bytes `first` and `first` + 1 of `lows` as two i16, whose signs are the top bits of the low two bytes of `signs`.
BL_INLINE u32 widen_bytes(u32 lows, int first, u32 signs) {
#if BL_PTX
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(lows) : "r"(signs), "r"(0xD1C0 + 0x101 * first));
  return lows;
#else
  const auto one = [=](int i) { return u32(u8(lows >> 8 * (first + i))) | (signs >> (8 * i + 7) & 1) * 0xFF00; };
  return one(0) | one(1) << 16;
#endif
}

// Nibble n of `selector` (0 to 7) picks byte n of the result from the eight bytes of low and high.
BL_INLINE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  u32 result = 0;
#if BL_PTX
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
#else
  const u64 bytes = u64(high) << 32 | low;
  for (int n = 0; n < 4; ++n) result |= u32(u8(bytes >> 8 * (selector >> 4 * n & 7))) << 8 * n;
#endif
  return result;
}

// Bits `shift` to `shift` + 31 of the 64 in low and high; `shift` is under 32.
BL_INLINE u32 funnel_shift(u32 low, u32 high, int shift) {
#if BL_PTX
  return __funnelshift_r(low, high, shift);  // NVRTC 13 can loop for ever on the plain expression
#else
  return (u64(high) << 32 | low) >> shift;
#endif
}

// (word & mask) | rest in one instruction, which the compiler splits if it can tell that the bits do not overlap.
BL_INLINE u32 mask_and_merge(u32 word, u32 mask, u32 rest) {
#if BL_PTX
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(word) : "r"(mask), "r"(rest));
  return word;
#else
  return (word & mask) | rest;
#endif
}

// 0xFF in each byte whose top bit is set, and 0 in the others.
BL_INLINE u32 spread_top_bits(u32 word) {
#if BL_PTX
  return permute_bytes(word, 0, 0xBA98);  // NVIDIA's selectors 8 to 15 replicate a byte's top bit
#else
  return vcmpne4(word & TOP_BITS, 0u);
#endif
}

// Negates the bytes where `mask` is 0xFF. None of them may be zero.
BL_INLINE u32 negate_bytes(u32 bytes, u32 mask) {
#if BL_PTX
  // -b = ~b + 1, which cannot carry. The mask is 255 times the ones to add, and 255 * -LOW_BITS is 1 modulo 2^32.
  return (bytes ^ mask) + mask * -LOW_BITS;
#else
  return vsub4(bytes ^ mask, mask);
#endif
}

// ---- Floats

// The greater of two floats with no sign bit, or NaN if either is.
BL_INLINE float max_or_nan(float a, float b) {
#if BL_PTX >= 80
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return bit_cast<float>(greater(bit_cast<u32>(a), bit_cast<u32>(b)));  // as integers, NaNs are the greatest
#endif
}

BL_INLINE float fast_exp2(float x) {
#if BL_PTX
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return __builtin_exp2f(x);
#endif
}

BL_INLINE float fast_log2(float x) {
#if BL_PTX
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return __builtin_log2f(x);
#endif
}

// These two are accurate from -pi to pi.
BL_INLINE float fast_sin(float x) {
#if BL_PTX
  asm("sin.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return __builtin_sinf(x);
#endif
}

BL_INLINE float fast_cos(float x) {
#if BL_PTX
  asm("cos.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return __builtin_cosf(x);
#endif
}

BL_INLINE float fast_reciprocal(float x) {
#if BL_PTX
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / x;
#endif
}

BL_INLINE float fast_rsqrt(float x) {
#if BL_PTX
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / __builtin_sqrtf(x);
#endif
}

// Two floats, rounded to f16 or bf16, in one word.
template <class Half>
BL_INLINE u32 pack_pair(float low, float high) {
#if BL_PTX >= 80
  u32 pair;
  if constexpr (is_same<Half, f16>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  if constexpr (is_same<Half, bf16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return from_float<Half>(low).bits | u32(from_float<Half>(high).bits) << 16;
#endif
}

// Element 0 or 1 of such a word.
template <class Half>
BL_INLINE float unpack_pair(u32 pair, int which) {
  return to_float(Half{u16(pair >> 16 * which)});
}

// a * b + c for pairs of f16.
BL_INLINE u32 fma_pairs(u32 a, u32 b, u32 c) {
#if BL_PTX
  u32 result;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
#else
  const auto one = [=](int i) { return fmaf(unpack_pair<f16>(a, i), unpack_pair<f16>(b, i), unpack_pair<f16>(c, i)); };
  return pack_pair<f16>(one(0), one(1));
#endif
}

// ---- Tensor cores
//
// Matrices are spread over a warp in 8 x 8 pieces. Of each piece, lane 4r + c holds row r, columns 2c and 2c + 1.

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
  const Gathered<Pack<u32, 6> > all({a[0], a[1], a[2], a[3], b[0], b[1]});
  const int row = lane_index() / 4, column = lane_index() % 4 * 2;
  for (int holder = 0; holder < 4; ++holder) {
    const Pack<u32, 6> left = all[4 * row + holder];
    for (int next = 0; next < 2; ++next) {
      const Pack<u32, 6> right = all[4 * (column + next) + holder];
      for (int piece = 0; piece < 4; ++piece) {
        int& sum = sums[piece % 2 * 2 + next];
        sum = dot4(left[piece], right[4 + piece / 2], sum);
      }
    }
  }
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
#else
  const Gathered<Pack<u16, 8> > rows(*static_cast<const Pack<u16, 8>*>(row));
  const int r = lane_index() / 4, c = lane_index() % 4 * 2;
  for (int p = 0; p < 4; ++p)
    pieces[p] = TRANSPOSED ? rows[8 * p + c][r] | u32(rows[8 * p + c + 1][r]) << 16
                           : rows[8 * p + r][c] | u32(rows[8 * p + r][c + 1]) << 16;
#endif
}

// ---- Hopper's tensor cores
//
// Four neighbouring warps multiply together, in the background, and read the right factor from shared memory once for
// all. Registers are laid out as for mma_16x8x16, which is the twin: layers/tiles.h chooses between the two.
#if BL_PTX == 90 && defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define BL_WARPGROUPS

// Each warp's sums (16 x 64, as eight results of mma_16x8x16) += its a (16 x 16) times a matrix of f16, or its
// transpose. That has rows of 128 bytes, swizzled in blocks of eight rows that are aligned to their size.
template <bool TRANSPOSED>
BL_INLINE void warpgroup_mma(float* sums, const u32 (&a)[4], const void* matrix, int byte_offset) {
  constexpr u64 BLOCK_STRIDE = 1024 / 16, LAYOUT = u64(1) << 62 | BLOCK_STRIDE << 32 | BLOCK_STRIDE << 16;
  const u64 descriptor = LAYOUT + ((shared_address(matrix) & 0x3FFFF) / 16 + byte_offset / 16);
#define BL_FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, "
      "%14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, "
      "%35}, %36, 1, 1, 1, %37;"
      : BL_FOUR(0), BL_FOUR(4), BL_FOUR(8), BL_FOUR(12), BL_FOUR(16), BL_FOUR(20), BL_FOUR(24), BL_FOUR(28)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor), "n"(int(!TRANSPOSED)));
#undef BL_FOUR
}

// Runs the products that `issue` starts on COUNT `sums`, and `meanwhile`, which must leave their registers alone.
template <int COUNT, class Issue, class Meanwhile>
BL_INLINE void run_warpgroup(float* sums, Issue issue, Meanwhile meanwhile) {
  const auto pin_sums = [&] {  // the compiler does not know that they change in the background
#pragma unroll
    for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(sums[i])::"memory");
  };
  pin_sums();
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  issue();
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  meanwhile();
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin_sums();
}
#endif

// After writing shared memory that a warpgroup will multiply, and before the barrier.
BL_INLINE void publish_to_warpgroups() {
#ifdef BL_WARPGROUPS
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

}  // namespace bitlane
