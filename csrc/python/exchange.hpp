// Dispatch, combine and their row kernels.
#pragma once

#include "exchange/exchange.hpp"
#include "python/addresses.hpp"

namespace spola::python {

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

inline Quant quant_of(QuantFields fields) { return {get<0>(fields), get<1>(fields), at<float>(get<2>(fields))}; }

inline void bind_exchange(nb::module_& m) {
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

inline void bind_kernels(nb::module_& m) {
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

}  // namespace spola::python
