// The part of the binding that takes torch's own objects.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string_view.h>

#include <map>
#include <optional>

#include "collectives/collectives.hpp"
#include "shm/connection.hpp"

namespace spola {

namespace nb = nanobind;

inline nb::object interned(const char* name) { return nb::steal(PyUnicode_InternFromString(name)); }

// Finds the bytes of a CPU tensor. It gives nothing for any other object, subclasses of the tensor type included, nor
// for a tensor whose storage does not hold it: memory/checks.py deals with those.
class Viewer {
 public:
  struct Plain {
    Bytes bytes;
    nb::dlpack::dtype type;
    int64_t rows, dims = 0;
  };

  struct View {
    Spaced bytes;
    nb::dlpack::dtype type;
    int64_t rows, dims;
  };

  explicit Viewer(nb::handle tensor_type) : tensor_type_(tensor_type) {
    const nb::object capsule = nb::getattr(tensor_type, "__dlpack_c_exchange_api__", nb::none());
    if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return;
    const auto* api = static_cast<const DLPackApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (api->major == 1) describe_ = api->describe;
  }

  std::optional<View> view(nb::handle object) const {
    nb::dlpack::dltensor tensor;
    if (!describe_ || !object.type().is(tensor_type_)) return {};
    if (describe_(object.ptr(), &tensor) != 0) return PyErr_Clear(), std::nullopt;
    // DLPack does not show that torch has put off a negation, or the conjugation of a complex tensor.
    const bool complex = tensor.dtype.code == static_cast<uint8_t>(nb::dlpack::dtype_code::Complex);
    if (tensor.device.device_type != nb::device::cpu::value || complex || object.attr(is_neg_)().is(Py_True)) return {};
    const int64_t rows = tensor.ndim ? tensor.shape[0] : 1;
    if (std::count(tensor.shape, tensor.shape + tensor.ndim, 0)) return View{{}, tensor.dtype, rows, tensor.ndim};
    int64_t run = 1, runs = 1, pitch = 0;
    for (int dim = tensor.ndim - 1; dim >= 0; --dim) {
      const int64_t size = tensor.shape[dim], stride = tensor.strides[dim];
      if (size == 1) continue;
      if (runs == 1 && stride == run) {
        run *= size;
        continue;
      }
      if (runs == 1) pitch = stride;
      if (pitch < run || stride != runs * pitch) return {};
      runs *= size;
    }
    const size_t bits = tensor.dtype.bits * tensor.dtype.lanes;
    std::byte* const data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
    const Spaced bytes{data, runs * run * bits / 8, run * bits / 8, pitch * bits / 8};
    if (!is_stored(object, bytes)) return {};
    return View{bytes, tensor.dtype, rows, tensor.ndim};
  }

  std::optional<Plain> plain(nb::handle object) const {
    const auto found = view(object);
    if (!found || !found->bytes.data || found->bytes.run != found->bytes.size) return {};
    return Plain{{found->bytes.data, found->bytes.size}, found->type, found->rows, found->dims};
  }

  // The address, rows and columns of a plain matrix that is not empty.
  std::optional<std::tuple<uintptr_t, size_t, size_t>> matrix(nb::handle object) const {
    const auto found = plain(object);
    if (!found || found->dims != 2) return {};
    const size_t elements = found->bytes.size() * 8 / found->type.bits;
    return {{reinterpret_cast<uintptr_t>(found->bytes.data()), found->rows, elements / found->rows}};
  }

 private:
  // The start of DLPack 1's table of C functions, which describes a tensor without linking against its library.
  struct DLPackApi {
    uint32_t major, minor;
    void* others[4];
    int (*describe)(void* object, nb::dlpack::dltensor* out);
  };

  // DLPack does not show that a storage was freed or shrunk, or never had memory.
  bool is_stored(nb::handle tensor, const Spaced& bytes) const {
    try {
      const nb::object storage = tensor.attr(untyped_storage_)();
      const auto start = nb::cast<uintptr_t>(storage.attr(data_ptr_)());
      return start && reinterpret_cast<uintptr_t>(bytes.data) + bytes.extent() <= start + nb::len(storage);
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_RuntimeError)) throw;
      return false;
    }
  }

  nb::handle tensor_type_;
  nb::object is_neg_ = interned("is_neg"), untyped_storage_ = interned("untyped_storage");
  nb::object data_ptr_ = interned("data_ptr");
  decltype(DLPackApi::describe) describe_ = nullptr;
};

// The commonest collectives straight from their tensors, since at 64 KiB asking a tensor about itself in Python costs
// more than moving its data. Each gives false, having done nothing, unless the call is a blocking one, none is
// `waiting` before it, no `profiler` runs, and its tensors are plain, fit together, and overlap at most as
// the in-place form of the call has it.
class FastPath {
 public:
  double timeout;  // The group's.

  // `terms` is backend.collectives.terms.
  FastPath(Connection& connection, double seconds, nb::handle tensor_type, nb::object waiting, nb::object profiler,
           nb::object is_profiling, nb::object terms)
      : timeout(seconds),
        connection_(connection),
        ranks_(connection.host.size()),
        viewer_(tensor_type),
        waiting_(waiting),
        profiler_(profiler),
        is_profiling_(is_profiling),
        terms_(terms) {}

  bool all_reduce(nb::handle tensors, nb::handle options) {
    if (!is_open(options) || !PyList_CheckExact(tensors.ptr()) || nb::len(tensors) != 1) return false;
    const nb::object tensor = tensors[0];
    const auto data = viewer_.plain(tensor);
    return data &&
           run("all_reduce", tensor, *data, op_of(options), options,
               [&](Call& call, const Reduction* reduction) { spola::all_reduce(call, *reduction, data->bytes); });
  }

  bool all_gather(nb::handle output, nb::handle input, nb::handle options) {
    if (!is_open(options)) return false;
    const auto whole = viewer_.plain(output), part = viewer_.plain(input);
    return fit(whole, part, ranks_) && apart_or_in_place(*whole, *part) &&
           run("all_gather", input, *part, 0, options,
               [&](Call& call, auto) { spola::all_gather(call, part->bytes, cut(*whole)); });
  }

  bool reduce_scatter(nb::handle output, nb::handle input, nb::handle options) {
    if (!is_open(options)) return false;
    const auto part = viewer_.plain(output), whole = viewer_.plain(input);
    return fit(whole, part, ranks_) && apart_or_in_place(*whole, *part) &&
           run("reduce_scatter", output, *part, op_of(options), options, [&](Call& call, const Reduction* reduction) {
             spola::reduce_scatter(call, *reduction, cut(*whole), part->bytes);
           });
  }

  bool all_to_all(nb::handle output, nb::handle input, nb::handle options) {
    if (!is_open(options)) return false;
    const auto to = viewer_.plain(output), from = viewer_.plain(input);
    if (!fit(to, from, 1) || to->rows % ranks_ != 0 || from->rows % ranks_ != 0) return false;
    if (overlap(*to, *from)) return false;
    return run("all_to_all", input, {{}, from->type, 0}, 0, options,
               [&](Call& call, auto) { spola::all_to_all(call, cut(*from), cut(*to)); });
  }

  // Also takes views such as columns, which then need no packing.
  bool all_to_all_views(const std::vector<nb::handle>& outputs, const std::vector<nb::handle>& inputs,
                        nb::handle options) {
    if (!is_open(options) || std::ssize(outputs) != ranks_ || std::ssize(inputs) != ranks_) return false;
    std::vector<Spaced> parts;
    std::optional<nb::dlpack::dtype> type;
    for (const auto* objects : {&outputs, &inputs})
      for (const nb::handle object : *objects) {
        const auto found = viewer_.view(object);
        if (!found || found->type != type.value_or(found->type)) return false;
        const Spaced& part = found->bytes;
        if (part.run < kLine && part.size > kLine * part.run) return false;  // torch copies many short runs faster.
        type = found->type;
        parts.push_back(part);
      }
    const auto to = std::span(parts).first(ranks_), from = std::span(parts).last(ranks_);
    for (int rank = 0; rank < ranks_; ++rank)
      for (const Spaced& other : std::span(parts).subspan(rank + 1))
        if (to[rank].may_overlap(other)) return false;
    return run("all_to_all", inputs[0], {{}, *type, 0}, 0, options,
               [&](Call& call, auto) { spola::all_to_all(call, from, to); });
  }

 private:
  using Plain = Viewer::Plain;

  static bool fit(const std::optional<Plain>& whole, const std::optional<Plain>& part, size_t times) {
    return whole && part && whole->type == part->type && whole->bytes.size() == part->bytes.size() * times;
  }

  static bool overlap(const Plain& a, const Plain& b) {
    return a.bytes.data() < b.bytes.data() + b.bytes.size() && b.bytes.data() < a.bytes.data() + a.bytes.size();
  }

  bool apart_or_in_place(const Plain& whole, const Plain& part) const {
    const std::byte* const own = whole.bytes.data() + connection_.host.rank() * part.bytes.size();
    return part.bytes.data() == own || !overlap(whole, part);
  }

  std::vector<Bytes> cut(const Plain& whole) const {
    std::vector<Bytes> parts(ranks_);
    for (int rank = 0; rank < ranks_; ++rank)
      parts[rank] = whole.bytes.subspan(rank * (whole.bytes.size() / ranks_), whole.bytes.size() / ranks_);
    return parts;
  }

  bool is_open(nb::handle options) const {
    return nb::getattr(options, async_op_, Py_True).is(Py_False) && nb::len(waiting_) == 0 &&
           profiler_.attr(is_profiling_).is(Py_False);
  }

  int64_t op_of(nb::handle options) const { return nb::hash(options.attr(reduce_op_)); }

  // The call's own timeout if it has one, and else the group's.
  double timeout_of(nb::handle options) const {
    nb::gil_scoped_acquire gil;
    const auto own = nb::cast<double>(options.attr("timeout").attr("total_seconds")());
    return own > 0 ? own : timeout;
  }

  // Calls `body(call, reduction)`. Python words a call's text, and is asked once for each kind of call.
  template <class Body>
  bool run(const char* name, nb::handle tensor, const Plain& data, int64_t op, nb::handle options, Body body) {
    const Kind kind{name, data.type.code, data.type.bits, data.type.lanes, data.bytes.size(), op};
    const auto known = known_.find(kind);
    const nb::object terms = known != known_.end() ? known->second : terms_(name, tensor, op);
    if (known_.size() >= kMostKnown) known_.clear();
    known_.try_emplace(kind, terms);
    if (terms.is_none()) return false;
    const auto text = nb::cast<std::string_view>(terms[0]);
    const auto* reduction = nb::cast<const Reduction*>(terms[1]);
    nb::gil_scoped_release free;
    const Timeout limit([this, options] { return timeout_of(options); });
    Call::run(connection_.rounds, text, 0, limit, [&](Call& call) { body(call, reduction); });
    return true;
  }

  using Kind = std::tuple<std::string_view, uint8_t, uint8_t, uint16_t, size_t, int64_t>;
  static constexpr size_t kMostKnown = 1024;

  Connection& connection_;
  int ranks_;
  Viewer viewer_;
  nb::object waiting_, profiler_, is_profiling_, terms_;  // `is_profiling_` names an attribute of `profiler_`.
  nb::object async_op_ = interned("asyncOp"), reduce_op_ = interned("reduceOp");
  std::map<Kind, nb::object> known_;
};

}  // namespace spola
