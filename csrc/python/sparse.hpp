// Embedding tables and MultiSlot text.
#pragma once

#include "python/addresses.hpp"
#include "sparse/multislot.hpp"
#include "sparse/table.hpp"

namespace spola::python {

inline void bind_table(nb::module_& m) {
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

inline void bind_slots(nb::module_& m) {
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

}  // namespace spola::python
