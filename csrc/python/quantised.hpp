// Quantised weights.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include "kernels/tasks.hpp"
#include "products/operand.hpp"
#include "python/addresses.hpp"

namespace spola::python {

// A matrix for each expert.
struct QuantisedStack {
  std::shared_ptr<const std::vector<QuantisedMatrix>> matrices;
  bool is_transposed = false;

  Operand operator[](size_t expert) const { return {matrices->at(expert), is_transposed}; }

  std::span<const QuantisedMatrix> untransposed() const {
    if (is_transposed) throw std::invalid_argument("Expected quantised weights as they are saved, not transposed.");
    return *matrices;
  }
};

// Only advice, so a failure changes nothing. For one call Linux reads no more than the device's read-ahead window,
// which is 128 KiB by default.
inline void read_ahead(const std::vector<Span>& spans) {
  const size_t page = sysconf(_SC_PAGESIZE), window = 128 << 10;
  for (const auto& [start, size] : spans)
    for (Address next = start / page * page; next < start + size; next += window)
      madvise(at(next), std::min(window, start + size - next), MADV_WILLNEED);
}

inline void bind_quantised(nb::module_& m) {
  using Two = std::pair<size_t, size_t>;
  nb::enum_<Code>(m, "Code")
      .value("int8", Code::int8)
      .value("int4", Code::int4)
      .value("e2m1", Code::e2m1)
      .value("e4m3", Code::e4m3);
  nb::class_<Part>(m, "Part").def(
      "__init__", [](Part* self, Code code, Span codes, std::tuple<Address, Type, size_t> scales, Two block, Two rows,
                     Two columns) {
        const auto [address, type, stride] = scales;
        new (self) Part{code,          at<uint8_t>(codes.first),
                        codes.second,  at(address),
                        type,          stride,
                        block.first,   block.second,
                        rows.first,    rows.second,
                        columns.first, columns.second};
      });
  nb::class_<QuantisedStack>(m, "QuantisedStack")
      .def("__init__",
           [](QuantisedStack* self, const std::vector<std::vector<Part>>& experts) {
             auto matrices = std::make_shared<std::vector<QuantisedMatrix>>();
             for (const std::vector<Part>& parts : experts) matrices->push_back({parts});
             new (self) QuantisedStack{matrices};
           })
      .def("transposed", [](const QuantisedStack& self) { return QuantisedStack{self.matrices, !self.is_transposed}; })
      .def(
          "widen",
          [](const QuantisedStack& self, const Stack& out, int threads, int lanes) {
            for (size_t expert = 0; const QuantisedMatrix& matrix : self.untransposed()) {
              const View own = out[expert++];
              share_rows(own.rows, own.columns, threads, [&](size_t first, size_t end) {
                matrix.widen(own.with_rows(first, end - first), first, 0, lanes);
              });
            }
          },
          FreeGil())
      .def(
          "stream_products",
          [](const QuantisedStack& self, Address out, Address rows, const std::vector<size_t>& counts, int threads,
             int lanes) {
            stream_products(at<float>(out), at<float>(rows), self.untransposed(), counts, threads, lanes);
          },
          FreeGil());
  m.def("read_ahead", read_ahead, FreeGil());
  m.def(
      "quantise",
      [](Address codes, Address scales, Code code, const Stack& weights, int threads) {
        quantise(at<uint8_t>(codes), at<BFloat16>(scales), code, weights.first, threads);
      },
      FreeGil());
}

}  // namespace spola::python
