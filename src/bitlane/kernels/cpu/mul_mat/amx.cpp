// The GEMM of block formats on Intel's matrix unit, which multiplies bfloat16 four times as fast as VNNI does int8.
//
// It takes the place of a format's own codec. A panel is the decoded weights, rounded to bfloat16, and a record is a
// run of bfloat16: no scale is left to apply, and both roundings together lose less than int8 activations do.
// Registers 0 to 3 hold the sums of 2 x 16 tokens by 2 tiles, 4 and 5 the tokens' runs, 6 and 7 the tiles' runs.
#include "cpu/mul_mat/gemm.h"

#if defined(__AMX_BF16__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace bitlane {
namespace {

constexpr int REGISTER_ROWS = 16, REGISTER_BYTES = REGISTER_ROWS * VECTOR_BYTES, WIDTH = 2 * REGISTER_ROWS;

// The bfloat16 of `low`, then those of `high`.
BL_INLINE __m512i narrowed(Floats low, Floats high) { return __m512i(_mm512_cvtne2ps_pbh(high, low)); }

void encode(u8* records, const float* x, i64 runs, i64 width, bool) {
  for (i64 run = 0; run < runs; ++run, x += RUN)
    store_as(records + run * width * VECTOR_BYTES, narrowed(load(x), load(x + LANES)));
}

// The panel is [run][tile][pair of columns], with both columns of a row in its lane.
void expand(void* panel, const Tiles& tiles, i64 first, i64 count) {
  Vector<u16> interleaved;
  for (int i = 0; i < RUN; ++i) interleaved[i] = i / 2 + i % 2 * LANES;
  Floats levels[PANEL_BYTES / sizeof(Floats)], columns[RUN];
  auto* pairs = static_cast<__m512i*>(panel);
  tiles.codec->expand(levels, tiles, first, count);
  for (i64 run = 0; run < count / RUN * PANEL_TILES; ++run) {
    tiles.codec->run_columns(columns, levels, run);
    BL_UNROLLED_FOR (int i = 0; i < RUN; i += 2)
      store_as(pairs++, _mm512_permutexvar_epi16(__m512i(interleaved), narrowed(columns[i], columns[i + 1])));
  }
}

void multiply_panel(const PanelPass& pass) {
  const auto [sums, panel, records, upcoming, count, tokens, fresh] = pass;
  constexpr int STRIDE = PANEL_TILES * VECTOR_BYTES;
  Floats* later_sums = sums + REGISTER_ROWS * PANEL_TILES;
  const u8* weights = static_cast<const u8*>(panel);
  if (fresh) {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  } else {
    _tile_stream_loadd(0, sums, STRIDE);
    _tile_stream_loadd(1, sums + 1, STRIDE);
    _tile_stream_loadd(2, later_sums, STRIDE);
    _tile_stream_loadd(3, later_sums + 1, STRIDE);
  }
  for (i64 at = 0; at < count / RUN * 2 * REGISTER_BYTES; at += 2 * REGISTER_BYTES) {
    prefetch<L2, 2 * REGISTER_BYTES / BAND_PANELS>(upcoming + at / BAND_PANELS);
    // Streaming loads keep the records, which only pass through, from pushing the panel out of L1.
    _tile_stream_loadd(4, records + at, VECTOR_BYTES);
    _tile_loadd(6, weights + at, VECTOR_BYTES);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, weights + at + REGISTER_BYTES, VECTOR_BYTES);
    _tile_dpbf16ps(1, 4, 7);
    _tile_stream_loadd(5, records + at + REGISTER_BYTES, VECTOR_BYTES);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
  }
  _tile_stored(0, sums, STRIDE);
  _tile_stored(1, sums + 1, STRIDE);
  _tile_stored(2, later_sums, STRIDE);
  _tile_stored(3, later_sums + 1, STRIDE);
  asm volatile("" ::: "memory");  // GCC does not know that these touch memory
}

struct alignas(64) RegisterShapes {
  u8 palette = 1, reserved[15] = {};
  u16 row_bytes[16] = {};
  u8 rows[16] = {};

  constexpr RegisterShapes() {
    for (int i = 0; i < 8; ++i) row_bytes[i] = VECTOR_BYTES, rows[i] = REGISTER_ROWS;
  }
};

void mul_mat_amx(Task task, i64 tokens, i64 token_parts, i64 share_scales, List<Product> products) {
  static constexpr RegisterShapes SHAPES;
  // Other libraries set their shapes once for each thread, so put back what was there. If that was nothing, doing so
  // releases the unit. GCC's intrinsics would tell the compiler of only the first eight bytes.
  RegisterShapes before;
  asm volatile("sttilecfg %0" : "=m"(before));
  asm volatile("ldtilecfg %0" ::"m"(SHAPES) : "memory");
  mul_mat_gemm(task, tokens, token_parts, share_scales, products);
  asm volatile("ldtilecfg %0" ::"m"(before) : "memory");
}

}  // namespace
}  // namespace bitlane

BL_ENTRY(mul_mat_amx, bitlane::mul_mat_amx)
BL_CODEC(amx, {.lanes = bitlane::LANES,
               .record_bytes = bitlane::VECTOR_BYTES,
               .gemm_width = bitlane::WIDTH,
               .slab = bitlane::SUPER_BLOCK,
               .encode = bitlane::encode,
               .multiply_panel = bitlane::multiply_panel,
               .expand = bitlane::expand})

// Linux lets a process use the unit only once it has asked.
BL_EXPORT int bl_enable_amx() {
  constexpr int REQUEST_PERMISSION = 0x1023, TILE_DATA = 18, AMX_BF16 = 1 << 22;
  unsigned a, b, c, features;
  __cpuid_count(7, 0, a, b, c, features);
  return features & AMX_BF16 && syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}
#else
BL_EXPORT int bl_enable_amx() { return 0; }
#endif
