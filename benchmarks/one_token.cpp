// one_token ROWS K: multiplies weights of CODEC, all zeros, by one token. It is for count_arm_instructions.sh.
#include <cstdlib>

#include "cpu/mul_mat/operands.h"

using namespace bitlane;

extern "C" const Codec CODEC;
extern "C" void bl_mul_mat_stream(const Task&, const void* words);

alignas(256) u8 zeros[1 << 22], records[1 << 20], out[1 << 20], scratch[SCRATCH_BYTES];

int main(int, char** arguments) {
  const i64 rows = std::atoll(arguments[1]), k = std::atoll(arguments[2]);
  const Weights weights{&CODEC, zeros, zeros, rows, k, 2 * k, 0};
  const struct {
    i64 tokens, width, products;
    Product product;
  } words{1, 1, 1, {weights, &CODEC, records, {out, rows, FloatRows::Type::f32}}};
  bl_mul_mat_stream(Task{0, 1, scratch}, &words);
}
