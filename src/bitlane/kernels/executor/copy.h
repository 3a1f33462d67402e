// The arrays of one eager concat or copy, read as fast as NumPy reads them. eager/unplanned.py is the caller.
//
// It only says whether a call is sound. One that is not goes on to the planner, which words the error.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <utility>

#include "executor/gpu_moves.h"

namespace bitlane {

namespace nb = nanobind;

class Copy {
 public:
  enum Aim { READY, REFUSED, NEEDS_TWO_PASSES };

  Moves moves;
  nb::object source_type, to_type;
  bool converts = false;

  // describers[its type] turns what is not a plain ndarray into one, or into (address, end of its memory, dtype,
  // itemsize, shape, strides, the bytes that a stride counts), or into None.
  static std::optional<Copy> of(nb::handle sources, nb::handle describers) {
    Copy copy;
    copy.sources_ = nb::tuple(sources);
    copy.describers_ = nb::borrow(describers);
    copy.arrays_.reserve(copy.sources_.size() + 1);
    copy.extents_.reserve(2 * (copy.sources_.size() + 1));
    for (const nb::handle source : copy.sources_) {
      const nb::object type = copy.read(source);
      if (!copy.source_type) copy.source_type = type;
      if (!type || !(type.is(copy.source_type) || type.equal(copy.source_type))) return {};
    }
    return copy;
  }

  // The shape of the sources joined along `axis`, or None.
  nb::object join(nb::handle number) {
    const i64 axis = PyNumber_AsSsize_t(number.ptr(), nullptr);  // clips one that is out of range
    if (axis == -1 && PyErr_Occurred()) throw nb::python_error();
    const auto first = view(0).extents;
    const i64 ndim = first.size();
    if (axis < -ndim || axis >= ndim) return nb::none();
    axis_ = axis < 0 ? axis + ndim : axis;
    for (size_t index = 0; index < sources_.size(); ++index) {
      const auto extents = view(index).extents;
      if (!fits(extents) || __builtin_add_overflow(length_, extents[axis_].size, &length_)) return nb::none();
    }
    nb::list shape;
    for (i64 i = 0; i < ndim; ++i) shape.append(i == axis_ ? length_ : first[i].size);
    return nb::tuple(shape);
  }

  // Makes the moves into `out`: those of the concat after `join`, else that of a copy. A concat's new, dense result
  // may be given as its address.
  int aim(nb::handle out) {
    if (!(to_type = axis_ >= 0 && PyLong_CheckExact(out.ptr()) ? read_result(out) : read(out))) return REFUSED;
    const View to = view(sources_.size());
    converts = !to_type.is(source_type) && !to_type.equal(source_type);
    const bool joins = axis_ >= 0;
    if (joins ? converts || !fits(to.extents) || to.extents[axis_].size != length_ : to.size() != view(0).size())
      return REFUSED;
    if (!to.size()) return READY;
    if (std::ranges::any_of(to.extents, [](Extent extent) { return extent.size > 1 && !extent.stride; }))
      return REFUSED;

    const auto [low, high] = to.span();
    Extent extents[MOST_DIMENSIONS];
    std::ranges::copy(to.extents, extents);
    View part{to.first, to.itemsize, {extents, to.extents.size()}};
    moves.reserve(sources_.size());
    for (size_t index = 0; index < sources_.size(); ++index) {
      const View from = view(index);
      if (joins) extents[axis_].size = from.extents[axis_].size;
      const auto [from_low, from_high] = from.span();
      if ((from.size() && from_low < high && low < from_high) || !moves.add(part, from, converts))
        return NEEDS_TWO_PASSES;
      if (joins) part.first += extents[axis_].size * extents[axis_].stride;
    }
    return READY;
  }

  // A list of (blocks, a table of `capacity` moves), or None if a move has no word.
  nb::object gpu_tables(size_t capacity, i64 words_per_block) const {
    nb::list tables;
    std::vector<GpuMove> table;
    i64 blocks = 0;
    for (const Move& move : moves.all()) {
      table.push_back(gpu_move(move, converts, arrays_.back().itemsize, arrays_[0].itemsize));
      if (!table.back().word) return nb::none();
      table.back().end_block = blocks += ceil_div(table.back().count, words_per_block);
      if (table.size() < capacity && &move != &moves.all().back()) continue;
      table.resize(capacity, GpuMove(table.back()));
      tables.append(nb::make_tuple(std::exchange(blocks, 0), nb::bytes(table.data(), capacity * sizeof(GpuMove))));
      table.clear();
    }
    return tables;
  }

  // Equal for the calls that one program serves, if their addresses are equal within `class_bits`.
  nb::bytes layout(u64 class_bits) const {
    std::vector<Extent> key = extents_;
    for (const Array& array : arrays_) key.push_back({array.ndim, i64(u64(array.first) & class_bits)});
    key.push_back({axis_, arrays_[0].itemsize});
    return nb::bytes(key.data(), key.size() * sizeof(Extent));
  }

  std::vector<u64> addresses() const {
    std::vector<u64> addresses;
    addresses.reserve(arrays_.size());
    for (const Array& array : arrays_) addresses.push_back(u64(array.first));
    return addresses;
  }

 private:
  struct Array {
    u8* first;
    i64 itemsize, first_extent, ndim;
  };

  View view(size_t index) const {
    const Array& array = arrays_[index];
    return {array.first, array.itemsize, std::span(extents_).subspan(array.first_extent, array.ndim)};
  }

  // Whether a shape is the first source's, apart from the joined axis.
  bool fits(std::span<const Extent> extents) const {
    const auto first = view(0).extents;
    if (extents.size() != first.size()) return false;
    for (i64 i = 0; i < i64(first.size()); ++i)
      if (i != axis_ && extents[i].size != first[i].size) return false;
    return true;
  }

  // Each of these notes an array and returns its dtype, or nothing if it cannot be used.
  nb::object read(nb::handle array) {
    static const nb::handle ndarray = nb::object(nb::module_::import_("numpy").attr("ndarray")).release();
    if (array.type().is(ndarray)) return read_ndarray(array);
    const nb::object described = describers_[array.type()](array);
    if (described.is_none()) return {};
    return described.type().is(ndarray) ? read_ndarray(described) : read_tuple(described);
  }

  nb::object read_ndarray(nb::handle array) {
    static const nb::handle dtype = PyUnicode_InternFromString("dtype");
    Py_buffer buffer;
    if (PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_STRIDES)) throw nb::python_error();
    arrays_.push_back({static_cast<u8*>(buffer.buf), buffer.itemsize, i64(extents_.size()), buffer.ndim});
    for (int i = 0; i < buffer.ndim; ++i) extents_.push_back({buffer.shape[i], buffer.strides[i]});
    PyBuffer_Release(&buffer);
    return arrays_.back().itemsize ? nb::getattr(array, dtype) : nb::object();
  }

  nb::object read_result(nb::handle address) {
    const Array first = arrays_[0];
    arrays_.push_back(
        {reinterpret_cast<u8*>(nb::cast<u64>(address)), first.itemsize, i64(extents_.size()), first.ndim});
    extents_.resize(extents_.size() + first.ndim);
    for (i64 i = first.ndim, stride = first.itemsize; i--;) {
      const i64 size = i == axis_ ? length_ : extents_[i].size;
      extents_[arrays_.back().first_extent + i] = {size, std::exchange(stride, stride * size)};
    }
    return source_type;
  }

  nb::object read_tuple(nb::handle fields) {
    enum { ADDRESS, END, DTYPE, ITEMSIZE, SHAPE, STRIDES, UNIT };
    const auto at = [](nb::handle tuple, i64 index) { return nb::handle(PyTuple_GetItem(tuple.ptr(), index)); };
    const auto number = [&](nb::handle tuple, i64 index) { return nb::cast<i64>(at(tuple, index)); };
    const nb::handle shape = at(fields, SHAPE), strides = at(fields, STRIDES);
    const i64 itemsize = number(fields, ITEMSIZE), unit = number(fields, UNIT), ndim = nb::len(shape);
    if (ndim > MOST_DIMENSIONS) return {};
    arrays_.push_back({reinterpret_cast<u8*>(number(fields, ADDRESS)), itemsize, i64(extents_.size()), ndim});
    for (i64 i = 0; i < ndim; ++i) extents_.push_back({number(shape, i), number(strides, i) * unit});
    const View whole = view(arrays_.size() - 1);
    return whole.size() && i64(whole.span().second) > number(fields, END) ? nb::object()
                                                                          : nb::borrow(at(fields, DTYPE));
  }

  nb::tuple sources_;  // keeps them alive while the GIL is released
  nb::object describers_;
  std::vector<Array> arrays_;
  std::vector<Extent> extents_;
  i64 axis_ = -1, length_ = 0;
};

}  // namespace bitlane
