// The core's Python face. Tensors come as addresses of contiguous memory, which the caller checks and keeps alive.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "binding_shortcut.hpp"
#include "connection.hpp"
#include "decode.hpp"
#include "exchange.hpp"
#include "experts.hpp"
#include "slots_table.hpp"
#include "slots_text.hpp"

namespace nb = nanobind;
using namespace spola;

namespace {

using Address = uintptr_t;
using Span = std::pair<Address, size_t>;
using Words = std::string_view;
using FreeGil = nb::call_guard<nb::gil_scoped_release>;

template <class T = std::byte>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

Bytes bytes(Span span) { return {at(span.first), span.second}; }

std::vector<Bytes> parts(const std::vector<Span>& spans, const Connection& connection) {
  if (std::ssize(spans) != connection.host.size()) throw std::invalid_argument("Expected one part for each rank.");
  std::vector<Bytes> parts(spans.size());
  std::ranges::transform(spans, parts.begin(), bytes);
  return parts;
}

void answer_signals() {
  nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

void set_error(const char* kind, const char* message) {
  // A message that was cut to fit shared memory may end within a character.
  nb::object text = nb::steal(PyUnicode_DecodeUTF8(message, std::strlen(message), "replace"));
  PyErr_SetObject(nb::module_::import_("spola.channel.errors").attr(kind).ptr(), text.ptr());
}

void translate(const std::exception_ptr& error, void*) {
  try {
    std::rethrow_exception(error);
  } catch (const PeerFailure& failure) {
    set_error("PeerError", failure.what());
  } catch (const Disagreement& disagreement) {
    set_error("MismatchError", disagreement.what());
  } catch (const std::system_error& failure) {
    PyErr_SetObject(PyExc_OSError, nb::make_tuple(failure.code().value(), failure.what()).ptr());
  }
}

void bind_types(nb::module_& m) {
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

void bind_connection(nb::module_& m) {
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
      .def("notify", [](Connection& c, int peer, int slot) { c.slots.notify(peer, slot); })
      .def(
          "wait", [](Connection& c, int peer, int slot, double timeout) { return c.slots.wait(peer, slot, timeout); },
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
void bind_collectives(nb::module_& m) {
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

void bind_shortcut(nb::module_& m) {
  nb::class_<Viewer>(m, "Viewer").def(nb::init<nb::handle>()).def("matrix", &Viewer::matrix, nb::arg().none());
  nb::class_<Shortcut>(m, "Shortcut")
      .def(nb::init<Connection&, double, nb::handle, nb::object, nb::object, nb::object>(), nb::keep_alive<1, 2>())
      .def_rw("timeout", &Shortcut::timeout)
      .def("all_reduce", &Shortcut::all_reduce)
      .def("all_gather", &Shortcut::all_gather)
      .def("reduce_scatter", &Shortcut::reduce_scatter)
      .def("all_to_all", &Shortcut::all_to_all)
      .def("all_to_all_views", &Shortcut::all_to_all_views);
}

// One rank's end of an Exchange, with its figures.
struct Exchanger {
  enum Step { kRoute = 1, kSpread, kSpreadQuantised, kCollect, kSpreadSlots, kCollectSlots };

  Connection& connection;
  nb::object timeout;  // Seconds, or a function that gives them.
  Placement placement;
  std::vector<size_t> rows = std::vector<size_t>(placement.held.size());
  std::vector<double> waited = std::vector<double>(connection.host.size());

  template <class Body>
  auto run(Words text, Step step, uint32_t flags, Body body) {
    nb::gil_scoped_release free;
    const Timeout limit([this] {
      nb::gil_scoped_acquire gil;
      return nb::cast<double>(PyCallable_Check(timeout.ptr()) ? timeout() : timeout);
    });
    return Call::run(connection.rounds, text, flags, limit, [&](Call& call) {
      call.step = step;
      call.waited = waited.data();
      return body(call);
    });
  }
};

using QuantFields = std::tuple<bool, float, Address>;

Quant quant_of(QuantFields fields) { return {get<0>(fields), get<1>(fields), at<float>(get<2>(fields))}; }

void bind_exchange(nb::module_& m) {
  m.attr("WIDEST_QUANTISED") = kWidestQuantised;
  nb::class_<Route>(m, "Route")
      .def_prop_ro("rows", &Route::rows)
      .def_ro("flags", &Route::flags)
      .def("write_counts",
           [](const Route& route, Address counts) {
             std::ranges::transform(route.runs, at<int64_t>(counts), [](auto& run) { return run.end - run.start; });
           })
      .def("write_origin", [](const Route& route, Address origin) { route.write_origin(at<int64_t>(origin)); });

  using Copies = std::vector<std::vector<std::pair<int32_t, int32_t>>>;
  nb::class_<Exchanger>(m, "Exchanger")
      .def(
          "__init__",
          [](Exchanger* self, Connection& c, nb::object timeout, const Copies& copies, std::vector<int32_t> held,
             size_t shared) {
            Placement placement{std::vector<std::vector<Place>>(copies.size()), std::move(held), shared};
            for (size_t id = 0; id < copies.size(); ++id)
              for (const auto& [rank, position] : copies[id]) placement.copies[id].push_back({rank, position});
            new (self) Exchanger{c, timeout, std::move(placement)};
          },
          nb::keep_alive<1, 2>())
      .def_ro("rows", &Exchanger::rows)
      .def_ro("waited", &Exchanger::waited)
      .def("route",
           [](Exchanger& e, Words text, uint32_t flags, Address ids, size_t tokens, size_t slots, size_t align) {
             return e.run(text, Exchanger::kRoute, flags, [&](Call& call) {
               Route route(call, e.placement, at<int64_t>(ids), tokens, slots, align);
               for (size_t i = 0; i < e.rows.size(); ++i) e.rows[i] += route.runs[i].padding - route.runs[i].start;
               return route;
             });
           })
      .def("spread",
           [](Exchanger& e, Words text, const Route& route, Address x, Address rows, size_t row_bytes) {
             e.run(text, Exchanger::kSpread, 0, [&](Call& call) { spread(call, route, at(x), at(rows), row_bytes); });
           })
      .def("spread_quantised",
           [](Exchanger& e, Words text, const Route& route, Address x, Type type, size_t width, QuantFields quant,
              Address rows, Address scales) {
             e.run(text, Exchanger::kSpreadQuantised, 0, [&](Call& call) {
               spread_quantised(call, route, at(x), type, width, quant_of(quant), at(rows), at<float>(scales));
             });
           })
      .def("collect",
           [](Exchanger& e, Words text, uint32_t flags, const Route& route, Address rows, Type type, size_t width,
              Address weights, Type weight_type, Address y) {
             return e.run(text, Exchanger::kCollect, flags, [&](Call& call) {
               collect(call, e.connection.pipes, route, at(rows), type, width, {at(weights), weight_type}, at(y));
               return call.flags();
             });
           })
      .def("spread_slots",
           [](Exchanger& e, Words text, const Route& route, Type type, Address by_slot, Address by_row) {
             e.run(text, Exchanger::kSpreadSlots, 0, [&](Call& call) {
               with_float(type, [&]<class T>(T) { spread_slots(call, route, at<T>(by_slot), at<T>(by_row)); });
             });
           })
      .def("collect_slots",
           [](Exchanger& e, Words text, const Route& route, Type type, Address by_row, Address by_slot) {
             e.run(text, Exchanger::kCollectSlots, 0, [&](Call& call) {
               with_float(type, [&]<class T>(T) { collect_slots(call, route, at<T>(by_row), at<T>(by_slot)); });
             });
           });
}

void bind_kernels(nb::module_& m) {
  m.def("fence", [] { std::atomic_thread_fence(std::memory_order_seq_cst); });
  m.def("copy", [](Address to, Address from, size_t count) { copy_bytes(at(to), at(from), count); }, FreeGil());
  m.def(
      "sort_keys",
      [](Address keys, size_t count, Address places, Address sources, size_t size, Address counts, size_t bins,
         size_t align, size_t room) {
        sort_keys({at<int64_t>(keys), count}, at<int64_t>(places), {at<int64_t>(sources), size},
                  {at<int64_t>(counts), bins + 1}, align, room);
      },
      FreeGil());
  m.def(
      "gather_rows",
      [](Address out, Address source, Address index, size_t count, size_t row_bytes) {
        gather_rows(at(out), at(source), {at<int64_t>(index), count}, row_bytes);
      },
      FreeGil());
  m.def(
      "quantise_rows",
      [](Address out, Address scales, Address source, Type type, size_t width, Address index, size_t count,
         Address experts, QuantFields quant) {
        quantise_rows(at(out), at<float>(scales), at(source), type, width, {at<int64_t>(index), count},
                      at<int64_t>(experts), quant_of(quant));
      },
      FreeGil());
  m.def(
      "sum_slots",
      [](Address out, Address rows, Type type, size_t width, Address index, Address weights, Type weight_type,
         size_t tokens, size_t slots) {
        sum_slots(at(out), at(rows), type, width, at<int64_t>(index), {at(weights), weight_type}, tokens, slots);
      },
      FreeGil());
  m.def(
      "weigh_back",
      [](Address grads, Address rows, Type type, size_t count, size_t width, Address weights, Type weight_type,
         Address dots) { weigh_back(at(grads), at(rows), type, count, width, {at(weights), weight_type}, at(dots)); },
      FreeGil());
}

void bind_experts(nb::module_& m) {
  m.def(
      "grouped_product",
      [](Address out, Address rows, Address weights, Type type, size_t outputs, size_t inputs,
         const std::vector<size_t>& counts, int threads, int lanes) {
        GroupedProduct{at<float>(out), at<float>(rows), at(weights), type, outputs, inputs, counts}.run(threads, lanes);
      },
      FreeGil());
}

void bind_table(nb::module_& m) {
  m.def(
      "sort_by_server",
      [](Address ids, size_t count, size_t servers, Address distinct, Address places) {
        return sort_by_server({at<uint64_t>(ids), count}, servers, at<uint64_t>(distinct), at<int64_t>(places));
      },
      FreeGil());
  // These keep the GIL, which is what keeps a table to one thread at a time.
  nb::class_<Table>(m, "Table")
      .def(nb::init<size_t, bool, uint64_t, float>())
      .def("__len__", &Table::size)
      .def("pull", [](Table& table, Address ids, size_t count,
                      Address rows) { table.pull({at<uint64_t>(ids), count}, at<float>(rows)); })
      .def("push", [](Table& table, Address ids, size_t count, Address gradients,
                      float lr) { table.push({at<uint64_t>(ids), count}, at<float>(gradients), lr); })
      .def("read", [](Table& table, size_t start, size_t count, Address ids,
                      Address rows) { table.read(start, count, at<uint64_t>(ids), at<float>(rows)); })
      .def("write", [](Table& table, Address ids, size_t count, Address rows, size_t server, size_t servers) {
        table.write({at<uint64_t>(ids), count}, at<float>(rows), server, servers);
      });
}

void bind_slots(nb::module_& m) {
  m.def("parse_slots", [](Span span, const std::vector<std::pair<bool, size_t>>& slots) {
    const Words text(at<char>(span.first), span.second);
    if (!text.ends_with('\n')) throw std::invalid_argument("Expected whole lines.");
    std::vector<Column> empty;
    for (const auto& [floats, size] : slots) empty.push_back({floats, size});
    SlotParser parser(std::move(empty));
    const auto fault = (nb::gil_scoped_release(), parser.parse(text));
    const auto copy = [](const auto& values) { return nb::bytearray(values.data(), std::span(values).size_bytes()); };
    nb::list columns;
    for (const Column& column : parser.columns)
      columns.append(nb::make_tuple(column.floats ? copy(column.reals) : copy(column.ids), copy(column.bounds)));
    return nb::make_tuple(columns, parser.lines, static_cast<int>(fault), parser.slot, parser.position() - text.data());
  });
}

void bind_decode(nb::module_& m) {
  nb::class_<Matrix>(m, "Matrix")
      .def("__init__", [](Matrix* self, Address weights, Type type, size_t outputs, size_t inputs, Address bias) {
        new (self) Matrix{at(weights), type, outputs, inputs, at<float>(bias)};
      });
  nb::class_<Residual>(m, "Residual")
      .def("__init__", [](Residual* self, Address norm, float epsilon, float scale, bool keeps) {
        new (self) Residual{at<float>(norm), epsilon, scale, keeps};
      });
  nb::class_<Attention>(m, "Attention")
      .def("__init__",
           [](Attention* self, Residual residual, Matrix query, Matrix key, Matrix value, Matrix output,
              Address query_norm, Address key_norm, size_t head_size, float scale) {
             new (self) Attention{residual,  query, key, value, output, at<float>(query_norm), at<float>(key_norm),
                                  head_size, scale};
           })
      .def(
          "step",
          [](const Attention& attention, Address hidden, Address turn, Address keys, Address values, size_t capacity,
             size_t length, int threads) {
            attention.step(at<float>(hidden), at<float>(turn), {at<float>(keys), at<float>(values), capacity, length},
                           threads);
          },
          FreeGil());
  nb::class_<Mixture>(m, "Mixture")
      .def(nb::init<Residual, Matrix, Matrix, Matrix, size_t, size_t, size_t, bool>())
      .def(
          "step", [](const Mixture& mixture, Address hidden, int threads) { mixture.step(at<float>(hidden), threads); },
          FreeGil());
}

}  // namespace

NB_MODULE(_core, m) {
  m.doc() = "Spola's native core.";
  nb::set_leak_warnings(false);  // A process may end with its groups open.
  nb::register_exception_translator(translate);
  bind_types(m);
  bind_connection(m);
  bind_collectives(m);
  bind_shortcut(m);
  bind_exchange(m);
  bind_kernels(m);
  bind_experts(m);
  bind_table(m);
  bind_slots(m);
  bind_decode(m);
}
