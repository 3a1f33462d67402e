// From two views to the move between them, as tensor/moves.py has it for plans, in a tenth of a microsecond.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "cpu/copies/move.h"

namespace bitlane {

constexpr int MOST_DIMENSIONS = 64;

struct Extent {
  i64 size, stride;  // in bytes
};

struct View {
  u8* first;
  i64 itemsize;
  std::span<const Extent> extents;  // outermost first

  i64 size() const {
    i64 size = 1;
    for (const Extent& extent : extents) size *= extent.size;
    return size;
  }

  // The bytes that its elements lie within, if it has any.
  std::pair<const u8*, const u8*> span() const {
    const u8 *low = first, *high = first + itemsize;
    for (const auto [size, stride] : extents) (stride < 0 ? low : high) += (size - 1) * stride;
    return {low, high};
  }
};

// Hands out a view's elements in order, innermost first, as the longest stretches of even stride.
class Stretches {
 public:
  explicit Stretches(const View& view) : left_(view.extents) { refill(); }

  Extent current{1, 0};

  void take(i64 size) {
    current = size == current.size ? Extent{1, 0} : Extent{current.size / size, current.stride * size};
    refill();
  }

 private:
  void refill() {
    for (; !left_.empty(); left_ = left_.first(left_.size() - 1)) {
      const Extent next = left_.back();
      if (current.size > 1 && next.size > 1 && next.stride != current.size * current.stride) break;
      current = {current.size * next.size, current.size > 1 ? current.stride : next.stride};
    }
  }

  std::span<const Extent> left_;
};

// As the words of a List<Move>. Axis 0 counts the bytes of a dense run, unless the elements are converted.
class Moves {
 public:
  std::vector<u64> words{0};
  i64 bytes = 0, runs = 0;

  std::span<const Move> all() const { return {reinterpret_cast<const Move*>(words.data() + 1), size_t(words[0])}; }

  void reserve(size_t moves) { words.reserve(moves * MOVE_WORDS + ROOM_FOR_ARGUMENTS); }

  // For views of equally many elements. False if their shapes have no common refinement.
  bool add(const View& to, const View& from, bool converts) {
    const i64 elements = to.size();
    if (!elements) return true;
    Move move{to.first, from.first};
    Axis axes[1 + MOST_DIMENSIONS];
    Axis* end = axes;
    if (!converts) *end++ = {to.itemsize, 1, 1};
    Axis* const sorted = end;
    for (Stretches a(to), b(from); a.current.size > 1;) {
      const i64 size = lesser(a.current.size, b.current.size);
      if (a.current.size != b.current.size && (a.current.size + b.current.size) % size) return false;
      *end++ = forward({size, a.current.stride, b.current.stride}, move);
      a.take(size), b.take(size);
    }
    std::sort(sorted, end, [](const Axis& a, const Axis& b) { return a.to_stride < b.to_stride; });
    const std::span<const Axis> merged = merge({axes, end});
    append(move, merged);
    bytes += elements * to.itemsize;
    runs += converts ? 0 : elements * to.itemsize / merged[0].size;
    return true;
  }

 private:
  static constexpr size_t MOVE_WORDS = sizeof(Move) / sizeof(u64), ROOM_FOR_ARGUMENTS = 4;

  // Flips an axis along which the destination goes backwards.
  static Axis forward(Axis axis, Move& move) {
    if (axis.to_stride >= 0) return axis;
    move.to += (axis.size - 1) * axis.to_stride;
    move.from += (axis.size - 1) * axis.from_stride;
    return {axis.size, -axis.to_stride, -axis.from_stride};
  }

  static std::span<Axis> merge(std::span<Axis> axes) {
    size_t count = !axes.empty();
    for (const Axis next : axes.subspan(count)) {
      Axis& last = axes[count - 1];
      if (next.to_stride == last.size * last.to_stride && next.from_stride == last.size * last.from_stride) {
        last.size *= next.size;
      } else {
        axes[count++] = next;
      }
    }
    return axes.first(count);
  }

  // With too many axes, each point of the outermost is a move of its own.
  void append(Move move, std::span<const Axis> axes) {
    if (axes.size() > MOST_AXES) {
      const Axis outer = axes.back();
      for (i64 i = 0; i < outer.size; ++i, move.to += outer.to_stride, move.from += outer.from_stride)
        append(move, axes.first(axes.size() - 1));
      return;
    }
    move.count = 1;
    for (size_t i = 0; i < MOST_AXES; ++i) move.count *= (move.axes[i] = i < axes.size() ? axes[i] : Axis{1}).size;
    const u64* first = reinterpret_cast<const u64*>(&move);
    words.insert(words.end(), first, first + MOVE_WORDS);
    ++words[0];
  }
};

}  // namespace bitlane
