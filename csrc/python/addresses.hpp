// Tensors come from Python as addresses of contiguous memory, which the caller checks and keeps alive.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "collectives/collectives.hpp"
#include "shm/connection.hpp"

namespace spola::python {

namespace nb = nanobind;

using Address = uintptr_t;
using Span = std::pair<Address, size_t>;
using Words = std::string_view;
using FreeGil = nb::call_guard<nb::gil_scoped_release>;

template <class T = std::byte>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

inline Bytes bytes(Span span) { return {at(span.first), span.second}; }

// A text that was cut to fit shared memory may end within a character.
inline nb::object lenient(Words text) { return nb::steal(PyUnicode_DecodeUTF8(text.data(), text.size(), "replace")); }

}  // namespace spola::python
