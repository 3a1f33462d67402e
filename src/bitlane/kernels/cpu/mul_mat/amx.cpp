// The GEMM of block formats on Intel's matrix unit, which multiplies bfloat16 four times as fast as VNNI does int8.
//
// It takes the place of a format's own codec. A panel is the decoded weights, rounded to bfloat16, and a record is a
// run of bfloat16: no scale is left to apply, and both roundings together lose less than int8 activations do.
// Registers 0 to 3 hold the sums of 2 x 16 tokens by 2 tiles, 4 and 5 the tokens' runs, 6 and 7 the tiles' runs.
#include "cpu/mul_mat/gemm.h"

#if defined(__AVX512F__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace bitlane {
namespace {

constexpr int REGISTER_ROWS = 16, REGISTER_BYTES = REGISTER_ROWS * VECTOR_BYTES, WIDTH = 2 * REGISTER_ROWS;
constexpr int SLAB = 512;  // 32 KB of the 48 in L1

// The bfloat16 of `low`, then those of `high`.
BL_INLINE __m512i narrowed(Floats low, Floats high) {
  __m512i halves;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(halves) : "vm"(low), "v"(high));
  return halves;
}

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
  for (i64 done = 0; done < count; done += SUPER_BLOCK) {
    const i64 size = lesser<i64>(SUPER_BLOCK, count - done);
    tiles.codec->expand(levels, tiles, first + done, size);
    for (i64 run = 0; run < size / RUN * PANEL_TILES; ++run) {
      tiles.codec->run_columns(columns, levels, run);
      BL_UNROLL for (int i = 0; i < RUN; i += 2)* pairs++ =
          _mm512_permutexvar_epi16(__m512i(interleaved), narrowed(columns[i], columns[i + 1]));
    }
  }
}

#define BL_AMX(text, ...) asm volatile(text::__VA_ARGS__ : "memory")
#define BL_MOVE_SUMS(move)                                                                                    \
  BL_AMX(move("(%0,%2)", "tmm0") move("64(%0,%2)", "tmm1") move("(%1,%2)", "tmm2") move("64(%1,%2)", "tmm3"), \
         "r"(sums), "r"(sums + REGISTER_ROWS * PANEL_TILES), "r"(i64(PANEL_TILES * VECTOR_BYTES)))
#define BL_LOAD(memory, tile) "tileloaddt1 " memory ", %%" tile ";"
#define BL_STORE(memory, tile) "tilestored %%" tile ", " memory ";"

void multiply_panel(Floats* sums, const void* panel, const u8* records, const u8* upcoming, i64 count, bool fresh) {
  if (fresh) {
    BL_AMX("tilezero %%tmm0; tilezero %%tmm1; tilezero %%tmm2; tilezero %%tmm3");
  } else {
    BL_MOVE_SUMS(BL_LOAD);
  }
  for (i64 at = 0; at < count / RUN * 2 * REGISTER_BYTES; at += 2 * REGISTER_BYTES) {
    prefetch_all<L2, 2 * REGISTER_BYTES / BAND_PANELS>(upcoming, at / BAND_PANELS);
    // The hint t1 keeps the records, which only pass through, from pushing the panel out of L1.
    BL_AMX(
        "tileloaddt1 (%0,%2), %%tmm4; tileloadd (%1,%2), %%tmm6; tdpbf16ps %%tmm6, %%tmm4, %%tmm0;"
        "tileloadd %c3(%1,%2), %%tmm7; tdpbf16ps %%tmm7, %%tmm4, %%tmm1;"
        "tileloaddt1 %c3(%0,%2), %%tmm5; tdpbf16ps %%tmm6, %%tmm5, %%tmm2; tdpbf16ps %%tmm7, %%tmm5, %%tmm3",
        "r"(records + at), "r"(static_cast<const u8*>(panel) + at), "r"(i64(VECTOR_BYTES)), "i"(REGISTER_BYTES));
  }
  BL_MOVE_SUMS(BL_STORE);
}

void mul_mat_amx(Task task, i64 tokens, i64 token_parts, List<Product> products) {
  struct alignas(64) {
    u8 palette = 1, reserved[15] = {};
    u16 row_bytes[16] = {};
    u8 rows[16] = {};
  } shapes;
  for (int tile = 0; tile < 8; ++tile) shapes.row_bytes[tile] = VECTOR_BYTES, shapes.rows[tile] = REGISTER_ROWS;
  BL_AMX("ldtilecfg %0", "m"(shapes));
  mul_mat_gemm(task, tokens, token_parts, products);
  BL_AMX("tilerelease");
}

}  // namespace
}  // namespace bitlane

BL_ENTRY(mul_mat_amx, bitlane::mul_mat_amx)
BL_CODEC(amx, {.record_bytes = bitlane::VECTOR_BYTES,
               .gemm_width = bitlane::WIDTH,
               .slab = bitlane::SLAB,
               .encode = bitlane::encode,
               .expand = bitlane::expand,
               .multiply_panel = bitlane::multiply_panel})

// Linux lets a process use the unit only once it has asked.
BL_EXPORT int bl_enable_amx() {
  constexpr int REQUEST_PERMISSION = 0x1023, TILE_DATA = 18, AMX_BF16 = 1 << 22;
  unsigned a, b, c, features;
  __cpuid_count(7, 0, a, b, c, features);
  return features & AMX_BF16 && syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}
#else
BL_EXPORT int bl_enable_amx() { return false; }
#endif
