// How the executor calls a kernel on the host.
//
// A plan's arguments arrive as 64-bit words, one for each number or pointer; a float sits in the low half of its
// word. A struct of 64-bit fields takes a word for each field. `call` unpacks them, so that a kernel is a plain
// function with typed parameters.
#pragma once

#include "common/numbers.h"
#include "common/signature.h"

namespace bitlane {

constexpr i64 SCRATCH_BYTES = 4 << 20;

// One of the `count` independent pieces of a launch. Any thread may run any of them, in any order.
struct Task {
  i64 index, count;
  void* scratch;  // SCRATCH_BYTES that belong to this thread, page-aligned, with no contents promised

  // This task's even share of `total` items is [begin, end).
  BL_INLINE i64 begin(i64 total) const { return total * index / count; }
  BL_INLINE i64 end(i64 total) const { return total * (index + 1) / count; }
};

using Entry = void (*)(const Task&, const u64* words);

// A parameter of any length, read in place: a count, and then that many structs.
template <class T>
struct List {
  const T *first, *last;

  BL_INLINE const T* begin() const { return first; }
  BL_INLINE const T* end() const { return last; }
};

template <class T>
BL_INLINE T take(const u64*& words) {
  T value;
  if constexpr (requires { value.begin(); }) {
    value.first = reinterpret_cast<decltype(value.first)>(words + 1);
    value.last = value.first + *words;
    words = reinterpret_cast<const u64*>(value.last);
  } else {
    __builtin_memcpy(&value, words, sizeof value);
    words += (sizeof value + 7) / 8;
  }
  return value;
}

template <class... Parameters>
struct Unpack {
  template <class Function>
  BL_INLINE Unpack(Function function, Parameters... parameters) {
    function(parameters...);
  }
};

// Braces evaluate from left to right, which a plain argument list does not promise.
template <class... Parameters>
BL_INLINE void call(void (*kernel)(Task, Parameters...), const Task& task, const u64* words) {
  Unpack<Parameters...>{[&](Parameters... rest) { kernel(task, rest...); }, take<Parameters>(words)...};
}

template <class... Parameters>
BL_INLINE void call(void (*kernel)(Parameters...), const u64* words) {
  Unpack<Parameters...>{kernel, take<Parameters>(words)...};
}

using ShowParameter = void (*)(const void* specimen, i64 bytes, bool is_list);

template <class T>
void show_parameter(ShowParameter show, const T*) {
  show(signature::specimen<T>(), sizeof(T), false);
}

template <class T>
void show_parameter(ShowParameter show, const List<T>*) {
  show(signature::specimen<T>(), sizeof(T), true);
}

template <class... Parameters>
BL_INLINE void show_signature(void (*)(Task, Parameters...), ShowParameter show) {
  (show_parameter(show, static_cast<Parameters*>(nullptr)), ...);
}

template <class... Parameters>
BL_INLINE void show_signature(void (*)(Parameters...), ShowParameter show) {
  (show_parameter(show, static_cast<Parameters*>(nullptr)), ...);
}

}  // namespace bitlane

#define BL_EXPORT extern "C" __attribute__((visibility("default")))

// Exports a function that shows each parameter of a kernel in turn.
#define BL_SIGNATURE(name, ...) \
  BL_EXPORT void bl_signature_##name(bitlane::ShowParameter show) { bitlane::show_signature(__VA_ARGS__, show); }

// Exports `void function(Task, ...)` under the name that plans use.
#define BL_ENTRY(name, ...)                                                        \
  BL_SIGNATURE(name, __VA_ARGS__)                                                  \
  BL_EXPORT void bl_##name(const bitlane::Task& task, const bitlane::u64* words) { \
    bitlane::call(__VA_ARGS__, task, words);                                       \
  }
