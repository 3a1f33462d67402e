// Many tokens times weights of any type, which become f16 in registers on their way to the tensor cores.
//
// A block owns the rows of panel blockIdx.y for the tokens of batch blockIdx.x. A warp owns SLICES times 16 of those
// rows, the left factor, and all the tokens, which the block stages in shared memory. k is never split and is always
// summed in order, so a token gets the same bits in a batch of any size, and from a block of any shape.
#include "gpu/intrinsics/conveyor.h"
#include "gpu/intrinsics/slabs.h"
#include "gpu/mul_mat/half_weights.h"

namespace bitlane {

// A lane's columns of out or of the residual. In WHOLE rows both exist, and are aligned. Negative rows are skipped.
template <class T, bool WHOLE>
struct TwoColumns {
  u8* const bytes;
  const i64 stride;
  const bool has_second;

  BL_INLINE TwoColumns(const Rows& matrix, int first, int left)
      : bytes(matrix.bytes + first * sizeof(T)), stride(matrix.stride), has_second(left > 1) {}

  BL_INLINE T* at(u32 row) const { return reinterpret_cast<T*>(bytes + row * stride); }

  BL_INLINE Pack<float, 2> get(int row) const {
    Pack<T, 2> two = {};
    if (WHOLE && row >= 0) two = *reinterpret_cast<const Pack<T, 2>*>(at(row));
    if (!WHOLE && row >= 0) two = {at(row)[0], at(row)[has_second]};
    return {to_float(two[0]), to_float(two[1])};
  }

  BL_INLINE void set(int row, float first, float second) const {
    T* const to = at(row);
    if (WHOLE && row >= 0) *reinterpret_cast<Pack<T, 2>*>(to) = {from_float<T>(first), from_float<T>(second)};
    if (!WHOLE && row >= 0) to[0] = from_float<T>(first);
    if (!WHOLE && row >= 0 && has_second) to[1] = from_float<T>(second);
  }
};

// k is cut into stages of WIDTH, and copies run AHEAD stages ahead. GROUPS of 32 columns at a time are multiplied in
// the background, while the next are decoded; with none, the warps multiply by themselves.
template <class W, int COPIES, int TOKENS, int WARPS, int SLICES, int WIDTH, int AHEAD, int GROUPS>
struct MatMat {
  static constexpr int THREADS = WARPS * WARP, WARP_ROWS = 16 * SLICES, STAGES = TILE_WIDTH / WIDTH;
  static_assert(!GROUPS || WARPS % 4 == 0, "in the background, warps multiply in fours");
  static_assert(TILE_WIDTH % WIDTH == 0 && WIDTH % SLAB_WIDTH == 0, "a step is whole stages of whole slabs");
  using Stage = Slab<TOKENS>[WIDTH / SLAB_WIDTH];
  using Weights = HalfWeights<W, WARP_ROWS, WIDTH, AHEAD, COPIES, THREADS>;
  static_assert(Weights::BOOK_BYTES % SLAB_ALIGNMENT == 0);

  // After the codebook. The plan knows its size.
  struct alignas(SLAB_ALIGNMENT) Shared {
    Conveyor<Stage, AHEAD, WARPS> x;
    alignas(128) typename Weights::Ring rings[WARPS];
    Pack<int, 2> pairs[TOKENS / 2];
    Pack<float, 2> scales[TOKENS / 2];
  };

  const HalfBatches& batches;
  const Product& product;
  const StoredCodebook* codebook;
  const int panel, k;

  Shared& shared = *reinterpret_cast<Shared*>(reinterpret_cast<u8*>(dynamic_shared<Shared>()) + Weights::BOOK_BYTES);
  const int steps = ceil_div(k, TILE_WIDTH), warp = warp_index(), first_row = (panel * WARPS + warp) * WARP_ROWS;
  Weights weights{shared.rings[warp], codebook, k};
  SlabSums<SLICES, TOKENS, (GROUPS > 0)> products;

  BL_INLINE void note_tokens(const Routing& routing, bool known_expert) {
    for (u32 token = threadIdx.x; token < TOKENS; token += THREADS) {
      const int pair = shared.pairs[token / 2][token % 2] = batches.pair(blockIdx.x * TOKENS + token);
      shared.scales[token / 2][token % 2] =
          pair >= 0 && known_expert ? batches.scales[routing.x_row(pair)] : not_a_number();
    }
  }

  // This ends the stage's group of copies.
  BL_INLINE void ask_for_x(u32 stage) {
    const Stage* stages = reinterpret_cast<const Stage*>(batches.x) + i64(blockIdx.x) * steps * STAGES;
    shared.x.ask(stages, stage, stage < steps * STAGES, warp);
    commit_copies();
  }

  BL_INLINE void take_step(u32 step) {
    constexpr int AT_ONCE = greater(GROUPS, 1);
#pragma unroll
    for (int group = 0; group < OCTETS; group += AT_ONCE) {
      const int stage = group * GROUP_WIDTH / WIDTH, column = group * GROUP_WIDTH % WIDTH;
      if (column == 0) wait_for_copies<AHEAD - 1>(), weights.begin(step, stage);
      u32 left[2 * AT_ONCE][SLICES][4];
#pragma unroll
      for (int n = 0; n < 2 * SLICES * AT_ONCE; ++n) {
        const int side = n % (2 * SLICES), next = n / (2 * SLICES);
        const Halves octet = weights.octet(side, group + next);
#pragma unroll
        for (int i = 0; i < 4; ++i) left[2 * next + i / 2][side / 2][i % 2 * 2 + side % 2] = octet[i];
      }
      if (column == 0) shared.x.await(step * STAGES + stage);
      products.start(left, shared.x[step * STAGES + stage][column / SLAB_WIDTH], column % SLAB_WIDTH);
      if (column == 0) weights.ask(step, stage), ask_for_x(step * STAGES + stage + AHEAD);
      products.template wait<1>();
      if (column == 0 && (step || stage)) shared.x.release(step * STAGES + stage - 1);
    }
  }

  // Calls visit(a token's pair, its scale, and the sums of the lane's two rows).
  template <class Visit>
  BL_INLINE void each_token(int slice, Visit visit) {
#pragma unroll
    for (int i = 0; i < TOKENS / 4; ++i) {
      const int two = i / 2 * PARTS + lane_index() % PARTS, sum = i / 2 * 4 + i % 2;
      const auto pairs = shared.pairs[two];
      const auto scales = shared.scales[two];
      visit(pairs[i % 2], scales[i % 2], products.sums[slice][sum], products.sums[slice][sum + 2]);
    }
  }

  // The residual comes first, so that its loads need not wait for stores.
  template <class Out, bool WHOLE>
  BL_INLINE void write(const Rows& residual) {
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      const int row = first_row + row_of_side(2 * slice), left = product.rows - row;
      if (left <= 0) return;
      const TwoColumns<Out, WHOLE> out(product.out, row, left), added(residual, row, left);
      const auto finish = [&](auto added_to) {
        each_token(slice, [&](int pair, float scale, float& first, float& second) {
          const Pack<float, 2> two = added_to(pair);
          first = fmaf(first, scale, two[0]), second = fmaf(second, scale, two[1]);
        });
      };
      residual ? finish([&](int pair) { return added.get(pair); }) : finish([](int) { return Pack<float, 2>{}; });
      each_token(slice, [&](int pair, float, float first, float second) { out.set(pair, first, second); });
    }
  }
};

// `follows` is as for mat_vec. Rows of out are WHOLE if they, and those of the residual, are aligned runs of two.
template <class W, class Out, bool WHOLE, int COPIES, int TOKENS, int WARPS, int SLICES, int WIDTH, int AHEAD,
          int RESIDENT, int GROUPS>
__global__ void __launch_bounds__(WARPS* WARP, RESIDENT)
    mat_mat(int follows, const __grid_constant__ Products products, const HalfBatches batches, const Routing routing,
            const StoredCodebook* codebook, int k) {
  if (follows) release_next_kernel();
  const Products::Place place = products.of_block(blockIdx.y);
  MatMat<W, COPIES, TOKENS, WARPS, SLICES, WIDTH, AHEAD, GROUPS> block{batches, place.product, codebook,
                                                                       int(place.block), k};

  // While the previous kernel ends, unless the weights depend on it.
  if (!follows && (routing.ids || !products.constant)) wait_for_previous_kernel();
  const int expert = routing.ids ? batches.expert_of_batch[blockIdx.x] : 0;
  if (expert < 0) return;  // never the first batch
  block.shared.x.open();
  block.weights.start(place.product, routing.known_or_first(expert), block.first_row);
  __syncthreads();
  if (!follows) wait_for_previous_kernel();
  release_next_kernel();

  // Once x is there.
#pragma unroll 1
  for (int stage = 0; stage < AHEAD; ++stage) block.ask_for_x(stage);
  block.note_tokens(routing, routing.knows(expert));
  __syncthreads();

  block.products.hold();
#pragma unroll 1
  for (int step = 0; step < block.steps; ++step) block.take_step(step);
  block.products.template wait<0>();
  block.products.hold();

  block.template write<Out, WHOLE>(products.residual);
  wait_for_copies<0>();
  if (follows && blockIdx.x == 0 && blockIdx.y == 0) wait_for_previous_kernel();
}

}  // namespace bitlane
