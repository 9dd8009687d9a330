// Grouped products and decode steps.
#pragma once

#include "decode/decode.hpp"
#include "kernels/grouped.hpp"
#include "python/quantised.hpp"

namespace spola::python {

inline void bind_experts(nb::module_& m) {
  m.def(
      "grouped_product",
      [](Address out, Address rows, Address weights, Type type, size_t outputs, size_t inputs,
         const std::vector<size_t>& counts, int threads, int lanes) {
        GroupedProduct{at<float>(out), at<float>(rows), at(weights), type, outputs, inputs, counts}.run(threads, lanes);
      },
      FreeGil());
}

inline void bind_decode(nb::module_& m) {
  nb::class_<Matrix>(m, "Matrix")
      .def("__init__", [](Matrix* self, Address weights, Type type, size_t outputs, size_t inputs,
                          Address bias) { new (self) Matrix{at(weights), type, outputs, inputs, at<float>(bias)}; })
      .def("__init__",
           [](Matrix* self, const QuantisedStack& weights, size_t outputs, size_t inputs, Address bias) {
             new (self) Matrix{nullptr, Type::float32, outputs, inputs, at<float>(bias), weights.untransposed()};
           })
      .def("adapt", [](Matrix& self, Address a, Address b, size_t rank) {
        self.a = at<float>(a), self.b = at<float>(b), self.rank = rank;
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
          [](const Attention& attention, Address hidden, Address rope,
             const std::vector<std::tuple<Address, Address, size_t, size_t>>& given, int threads) {
            std::vector<Attention::Cache> caches;
            for (const auto& [keys, values, capacity, length] : given)
              caches.push_back({at<float>(keys), at<float>(values), capacity, length});
            attention.step(at<float>(hidden), at<float>(rope), caches, threads);
          },
          FreeGil());
  nb::class_<Mixture>(m, "Mixture")
      .def(nb::init<Residual, Matrix, Matrix, Matrix, size_t, size_t, size_t, bool>())
      .def(
          "step",
          [](const Mixture& mixture, Address hidden, size_t tokens, int threads) {
            mixture.step(at<float>(hidden), tokens, threads);
          },
          FreeGil());
}

}  // namespace spola::python
