// Windows, connections and collectives.
#pragma once

#include "collectives/collectives.hpp"
#include "python/addresses.hpp"
#include "python/fast_path.hpp"

namespace spola::python {

inline std::vector<Bytes> parts(const std::vector<Span>& spans, const Connection& connection) {
  if (std::ssize(spans) != connection.host.size()) throw std::invalid_argument("Expected one part for each rank.");
  std::vector<Bytes> parts(spans.size());
  std::ranges::transform(spans, parts.begin(), bytes);
  return parts;
}

inline void answer_signals() {
  nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

inline void bind_types(nb::module_& m) {
  nb::enum_<Type>(m, "Type")
      .value("float64", Type::float64)
      .value("float32", Type::float32)
      .value("bfloat16", Type::bfloat16)
      .value("float16", Type::float16)
      .value("int64", Type::int64)
      .value("int32", Type::int32)
      .value("int16", Type::int16)
      .value("int8", Type::int8)
      .value("uint8", Type::uint8);
  nb::enum_<Op>(m, "Op")
      .value("SUM", Op::sum)
      .value("AVG", Op::avg)
      .value("PRODUCT", Op::product)
      .value("MIN", Op::min)
      .value("MAX", Op::max)
      .value("BAND", Op::band)
      .value("BOR", Op::bor)
      .value("BXOR", Op::bxor);
  nb::class_<Reduction>(m, "Reduction")
      .def(nb::init<Type, Op>())
      .def(
          "run",
          [](const Reduction& reduction, Span out, const std::vector<Address>& addresses) {
            std::vector<const std::byte*> sources(addresses.size());
            std::ranges::transform(addresses, sources.begin(), at<std::byte>);
            reduction(at(out.first), sources, out.second);
          },
          FreeGil());
}

inline void bind_connection(nb::module_& m) {
  using View = nb::ndarray<nb::memview, uint8_t, nb::ndim<1>>;
  nb::class_<Window>(m, "Window")
      .def(nb::init<std::string, size_t>())
      .def(nb::init<std::string>())
      .def(nb::init<size_t>())
      .def_prop_ro("descriptor", &Window::descriptor)
      .def(
          "view", [](Window& window) { return View(window.data(), {window.size()}); },
          nb::rv_policy::reference_internal);

  m.attr("PROTOCOL") = Connection::kProtocol;
  m.attr("MAX_RANKS") = Connection::kMaxRanks;
  nb::class_<Connection>(m, "Connection")
      .def("__init__",
           [](Connection* self, int rank, std::vector<std::shared_ptr<Window>> windows, std::vector<int> names) {
             new (self) Connection(rank, std::move(windows), std::move(names), answer_signals);
           })
      .def_static("reserved_bytes", &Connection::bytes)
      .def("leave", [](Connection& c, Words reason) { c.host.leave(reason); })
      .def("check_present", [](Connection& c) { c.host.check_present(); })
      .def("fault", [](Connection& c, int peer) { return c.host.fault(peer); })
      .def("last_call", [](Connection& c, int peer) { return c.rounds.last_call(peer); })
      .def("running_call",
           [](Connection& c) {
             const auto [calls, text, thread] = c.rounds.running_call();
             return nb::make_tuple(calls, lenient(text), thread);
           })
      .def("notify", [](Connection& c, int peer, int slot) { c.counters.notify(peer, slot); })
      .def(
          "wait",
          [](Connection& c, int peer, int slot, double timeout) { return c.counters.wait(peer, slot, timeout); },
          FreeGil())
      .def(
          "push", [](Connection& c, int peer, Span from) { return c.pipes.push(peer, bytes(from)); }, FreeGil())
      .def(
          "pull", [](Connection& c, int peer, Span to) { return c.pipes.pull(peer, bytes(to)); }, FreeGil())
      .def("events", [](Connection& c) { return c.pipes.events(c.host.rank()).read(); })
      .def("poke", [](Connection& c) { c.pipes.poke(c.host.rank()); })
      .def(
          "await_event",
          [](Connection& c, uint64_t seen, double timeout) {
            return c.host.wait([&] { return c.pipes.events(c.host.rank()).read() != seen; }, [](int) { return false; },
                               timeout);
          },
          FreeGil());
}

// Each of these is one collective call: `text` is what the ranks must agree on.
inline void bind_collectives(nb::module_& m) {
  m.def(
      "refuse",
      [](Connection& c, double timeout, const std::string& complaint) {
        Call::run(c.rounds, complaint, 0, timeout, [&](Call& call) { call.refuse(complaint); });
      },
      FreeGil());
  m.def(
      "barrier",
      [](Connection& c, Words text, double timeout) {
        Call::run(c.rounds, text, 0, timeout, [](Call& call) { call.meet(); });
      },
      FreeGil());
  m.def(
      "all_reduce",
      [](Connection& c, Words text, double timeout, const Reduction& reduction, Span data) {
        Call::run(c.rounds, text, 0, timeout, [&](Call& call) { all_reduce(call, reduction, bytes(data)); });
      },
      FreeGil());
  m.def(
      "reduce_scatter",
      [](Connection& c, Words text, double timeout, const Reduction& reduction, const std::vector<Span>& inputs,
         Span output) {
        Call::run(c.rounds, text, 0, timeout,
                  [&](Call& call) { reduce_scatter(call, reduction, parts(inputs, c), bytes(output)); });
      },
      FreeGil());
  m.def(
      "all_gather",
      [](Connection& c, Words text, double timeout, Span input, const std::vector<Span>& outputs) {
        Call::run(c.rounds, text, 0, timeout, [&](Call& call) { all_gather(call, bytes(input), parts(outputs, c)); });
      },
      FreeGil());
  m.def(
      "all_to_all",
      [](Connection& c, Words text, double timeout, const std::vector<Span>& inputs, const std::vector<Span>& outputs) {
        Call::run(c.rounds, text, 0, timeout,
                  [&](Call& call) { all_to_all(call, parts(inputs, c), parts(outputs, c)); });
      },
      FreeGil());
}

inline void bind_fast_path(nb::module_& m) {
  nb::class_<Viewer>(m, "Viewer").def(nb::init<nb::handle>()).def("matrix", &Viewer::matrix, nb::arg().none());
  nb::class_<FastPath>(m, "FastPath")
      .def(nb::init<Connection&, double, nb::handle, nb::object, nb::object, nb::object, nb::object>(),
           nb::keep_alive<1, 2>())
      .def_rw("timeout", &FastPath::timeout)
      .def("all_reduce", &FastPath::all_reduce)
      .def("all_gather", &FastPath::all_gather)
      .def("reduce_scatter", &FastPath::reduce_scatter)
      .def("all_to_all", &FastPath::all_to_all)
      .def("all_to_all_views", &FastPath::all_to_all_views);
}

}  // namespace spola::python
