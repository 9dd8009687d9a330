#include "python/training.hpp"

#include <nanobind/stl/variant.h>

#include "kernels/borrowers.hpp"
#include "layers/layers.hpp"
#include "products/product.hpp"
#include "python/quantised.hpp"

namespace spola::python {
namespace {

using Sizes = std::vector<size_t>;
using Operands = std::vector<std::pair<Stack, std::variant<Stack, QuantisedStack>>>;

Stack make_stack(Address data, Type type, Sizes shape, Sizes strides) {
  if (type != Type::float32 && type != Type::bfloat16 && type != Type::float16)
    throw std::invalid_argument("Expected float32, bfloat16 or float16.");
  if (shape.size() < 2 || shape.size() > 4 || strides.size() != shape.size())
    throw std::invalid_argument("Expected two to four axes.");
  shape.insert(shape.begin(), 4 - shape.size(), 1);
  strides.insert(strides.begin(), 4 - strides.size(), 0);
  return {{at(data), type, shape[2], shape[3], strides[2], strides[3]}, {shape[0], shape[1]}, {strides[0], strides[1]}};
}

const Unit& unit_named(Words name) {
  for (const Unit& unit : units())
    if (unit.name == name) return unit;
  throw std::invalid_argument("This processor has no " + std::string(name) + ".");
}

// Each group of the rows [R, K] of every term, times its own matrix of that term's weights [L, K, N].
void grouped_products(Words unit, const Stack& out, const Operands& operands, const Sizes& counts, float scale,
                      int threads) {
  std::vector<Term> terms;
  std::vector<Product> products;
  terms.reserve(counts.size() * operands.size());
  for (size_t group = 0, first = 0; group < counts.size(); first += counts[group++]) {
    for (const auto& [rows, weights] : operands) {
      const Operand right = std::visit([&](const auto& stack) -> Operand { return stack[group]; }, weights);
      terms.push_back({rows.first.with_rows(first, counts[group]), right});
    }
    products.push_back({out.first.with_rows(first, counts[group]), std::span(terms).last(operands.size()), scale});
  }
  multiply(unit_named(unit), products, threads);
}

// For each group, its rows of `left` [R, K], transposed, times its rows of `right` [R, N], into `out` [L, K, N].
void grouped_outer_products(Words unit, const Stack& out, const Stack& left, const Stack& right, const Sizes& counts,
                            bool adds, int threads) {
  std::vector<Term> terms;
  std::vector<Product> products;
  terms.reserve(counts.size());
  for (size_t group = 0, first = 0; group < counts.size(); first += counts[group++]) {
    terms.push_back(
        {left.first.with_rows(first, counts[group]).transposed(), right.first.with_rows(first, counts[group])});
    products.push_back({out[group], std::span(terms).last(1), 1, adds});
  }
  multiply(unit_named(unit), products, threads);
}

void bind_products(nb::module_& m) {
  nb::class_<Stack>(m, "Stack").def("__init__", [](Stack* self, Address data, Type type, Sizes shape, Sizes strides) {
    new (self) Stack(make_stack(data, type, std::move(shape), std::move(strides)));
  });
  m.def("units", [] {
    std::vector<Words> names;
    for (const Unit& unit : units()) names.push_back(unit.name);
    return names;
  });
  m.def("grouped_products", grouped_products, FreeGil());
  m.def("grouped_outer_products", grouped_outer_products, FreeGil());
}

// While it lives, the thread that made it shares cores with the ranks of a connection.
struct SharedCores {
  std::shared_ptr<Borrowers> borrowers;
};

void bind_cores(nb::module_& m) {
  nb::class_<SharedCores>(m, "SharedCores").def("__init__", [](SharedCores* self, Connection& c, int cores, int most) {
    Borrowers::of_this_thread() = (new (self) SharedCores{Borrowers::make(c.host.lend(cores), most)})->borrowers;
  });
}

void bind_activation(nb::module_& m) {
  using enum Activation::Function;
  using enum Activation::Gate;
  nb::enum_<Activation::Function>(m, "Function")
      .value("swish", swish)
      .value("gelu", gelu)
      .value("gelu_tanh", gelu_tanh)
      .value("relu", relu)
      .value("relu_squared", relu_squared);
  nb::enum_<Activation::Gate>(m, "Gate")
      .value("none", none)
      .value("first_half", first_half)
      .value("even_columns", even_columns);
  nb::class_<Activation>(m, "Activation")
      .def(nb::init<Activation::Function, Activation::Gate, float, float, float>())
      .def(
          "forward",
          [](const Activation& self, const Stack& inner, const Stack& projected, Address weights, int threads) {
            self.forward(inner.first, projected.first, at<float>(weights), threads);
          },
          FreeGil())
      .def(
          "backward",
          [](const Activation& self, const Stack& grad_projected, Address grad_weights, const Stack& inner,
             const Stack& projected, Address weights, int threads) {
            self.backward(grad_projected.first, at<float>(grad_weights), inner.first, projected.first,
                          at<float>(weights), threads);
          },
          FreeGil());
}

void bind_cross_entropy(nb::module_& m) {
  nb::class_<CrossEntropy>(m, "CrossEntropy")
      .def("__init__", [](CrossEntropy* self, const Stack& logits, Address targets, float scale,
                          float cap) { new (self) CrossEntropy{logits.first, at<int64_t>(targets), scale, cap}; })
      .def(
          "forward",
          [](const CrossEntropy& self, Address totals, Address scores, int threads) {
            self.forward(at<float>(totals), at<float>(scores), threads);
          },
          FreeGil())
      .def(
          "backward",
          [](const CrossEntropy& self, Address totals, int threads) { self.backward(at<float>(totals), threads); },
          FreeGil());
}

void bind_norm(nb::module_& m) {
  nb::class_<RmsNorm>(m, "RmsNorm")
      .def("__init__", [](RmsNorm* self, const Stack& x, Address weight,
                          float epsilon) { new (self) RmsNorm{x.first, at<float>(weight), epsilon}; })
      .def_ro_static("BLOCK", &RmsNorm::kBlock)
      .def(
          "forward", [](const RmsNorm& self, const Stack& y, int threads) { self.forward(y.first, threads); },
          FreeGil())
      .def(
          "backward",
          [](const RmsNorm& self, const Stack& grad_x, Address grad_weight, const Stack& grad_y, int threads) {
            self.backward(grad_x.first, at<float>(grad_weight), grad_y.first, threads);
          },
          FreeGil());
}

void bind_attention(nb::module_& m) {
  m.def("apply_rope", apply_rope, FreeGil());
  nb::class_<SpanAttention>(m, "SpanAttention")
      .def("__init__",
           [](SpanAttention* self, Words unit, const Stack& query, const Stack& key, const Stack& value,
              Address first_keys, float scale, Address totals, Address sinks) {
             new (self) SpanAttention{unit_named(unit),  query,           key, value, at<int64_t>(first_keys), scale,
                                      at<float>(totals), at<float>(sinks)};
           })
      .def("forward", &SpanAttention::forward, FreeGil())
      .def(
          "backward",
          [](const SpanAttention& self, const Stack& grad_query, const Stack& grad_key, const Stack& grad_value,
             Address grad_sinks, const Stack& grad_out, int threads) {
            self.backward(grad_query, grad_key, grad_value, at<float>(grad_sinks), grad_out, threads);
          },
          FreeGil());
}

}  // namespace

void bind_training(nb::module_& m) {
  bind_quantised(m);
  bind_products(m);
  bind_cores(m);
  bind_activation(m);
  bind_cross_entropy(m);
  bind_norm(m);
  bind_attention(m);
}

}  // namespace spola::python
