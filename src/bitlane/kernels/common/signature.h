// What lies where in a kernel's parameter, told from its type alone. backends/signatures.py checks plans against it.
//
// A specimen is a value whose every field has a mark in its lowest byte, and whose other bytes are zero. The mark is
// 'p' for a pointer, 'f' for a float, and its size for an integer.
#pragma once

#include "common/numbers.h"

namespace bitlane::signature {

// It converts only to scalars, so braces hand it on to the innermost fields of nested structs and arrays.
struct Mark {
  template <class T>
  operator T*() const {
    return reinterpret_cast<T*>('p');
  }

  template <class T>
    requires(!__is_class(T) && !__is_union(T))
  constexpr operator T() const {
    if constexpr (is_same<T, float>) return __builtin_bit_cast(float, u32('f'));
    return T(sizeof(T));
  }
};

template <class, int... FIELD>
struct Marks {
  template <class T>
  static constexpr bool FIT = requires { T{(void(FIELD), Mark{})...}; };

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmissing-braces"
  // Static storage has zeros for padding.
  template <class T>
  static inline const T SPECIMEN{(void(FIELD), Mark{})...};
#pragma GCC diagnostic pop
};

// As std::make_integer_sequence, whose header would slow down each of gpu-sim's compiles.
template <int COUNT>
#ifdef __clang__
using SoManyMarks = __make_integer_seq<Marks, int, COUNT>;
#else
using SoManyMarks = Marks<int, __integer_pack(COUNT)...>;
#endif

// The count of fields is sought from the usual one, a field a word.
template <class T, int FIELDS = (sizeof(T) + 7) / 8>
const T* specimen() {
  if constexpr (!SoManyMarks<FIELDS>::template FIT<T>)
    return specimen<T, FIELDS - 1>();
  else if constexpr (SoManyMarks<FIELDS + 1>::template FIT<T>)
    return specimen<T, FIELDS + 1>();
  else
    return &SoManyMarks<FIELDS>::template SPECIMEN<T>;
}

}  // namespace bitlane::signature
