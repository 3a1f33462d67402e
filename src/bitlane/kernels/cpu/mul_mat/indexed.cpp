// mul_mat for a mixture of experts. A slot is one of a token's choices.
//
// The slots are sorted into batches that share an expert. A task owns a range of the tiles of all batches; it brings a
// batch's records side by side, and then streams the weights as for a few tokens.
#include "cpu/mul_mat/operands.h"

namespace bitlane {
namespace {

struct Batch {
  i32 expert, first, count;  // `first` counts in the sorted slots
};

struct Schedule {
  i32* batch_count;
  Batch* batches;
  i32* slots;
};

// A counting sort, in one task. Ids out of range count as the expert after the last; `ends` has room for it too.
void sort_slots(Task, Schedule schedule, i32* ends, const i32* ids, i64 slots, i64 experts, i64 most_in_batch) {
  const auto expert_of = [&](i64 slot) { return lesser<i64>(u32(ids[slot]), experts); };
  for (i64 expert = 0; expert <= experts; ++expert) ends[expert] = 0;
  for (i64 slot = 0; slot < slots; ++slot) ++ends[expert_of(slot)];
  i32 batches = 0;
  for (i32 expert = 0, first = 0; expert <= experts; ++expert) {
    const i32 end = first + std::exchange(ends[expert], first);
    for (; first < end; first += schedule.batches[batches++].count)
      schedule.batches[batches] = {expert, first, i32((end - first) / ceil_div<i64>(end - first, most_in_batch))};
  }
  *schedule.batch_count = batches;
  for (i64 slot = 0; slot < slots; ++slot) schedule.slots[ends[expert_of(slot)]++] = slot;
}

// The records have a width of one, and `slots_per_row` neighbouring slots share theirs.
const u8* gather_records(u8* gathered, const Product& product, const i32* slots, i64 count, i64 slots_per_row) {
  const i64 size = product.codec->record_bytes, runs = product.weights.runs();
  const auto records_of = [&](i64 i) { return product.records + slots[i] / slots_per_row * runs * size; };
  if (count == 1) return records_of(0);
  for (i64 i = 0; i < count; ++i) {
    const u8* records = records_of(i);
    for (i64 run = 0; run < runs; ++run)
      __builtin_memcpy(gathered + (run * count + i) * size, records + run * size, size);
  }
  return gathered;
}

void mul_mat_indexed(Task task, Schedule schedule, i64 experts, i64 slots_per_row, List<Product> products) {
  const auto tiles_of = [&](const Product& product) { return *schedule.batch_count * product.weights.tiles(); };
  for_share(task, products, tiles_of, [&](const Product& product, i64 begin, i64 end) {
    const i64 tiles = product.weights.tiles();
    for (i64 batch = begin / tiles; batch * tiles < end; ++batch) {
      const auto [expert, first, count] = schedule.batches[batch];
      const i32* slots = schedule.slots + first;
      const i64 from = greater<i64>(begin - batch * tiles, 0), to = lesser(end - batch * tiles, tiles);
      if (expert < experts) {
        Floats* sums = static_cast<Floats*>(task.scratch);
        u8* gathered = reinterpret_cast<u8*>(sums + STREAMS * count);
        const u8* records = gather_records(gathered, product, slots, count, slots_per_row);
        product.stream(expert, from, to, records, count, sums, [&](i64 i) { return slots[i]; });
      } else if (from == 0) {
        for (i64 i = 0; i < count; ++i) product.out.fill_with_nan(slots[i], product.weights.rows);
      }
    }
  });
}

}  // namespace
}  // namespace bitlane

BL_ENTRY(sort_slots, bitlane::sort_slots)
BL_ENTRY(mul_mat_indexed, bitlane::mul_mat_indexed)
