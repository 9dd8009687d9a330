#include "kernels/tasks.hpp"
#include "layers/floats.hpp"
#include "layers/layers.hpp"

namespace spola {
namespace {

struct Point {
  float value, slope;
};

// x * sigmoid(u), where u has the derivative `rate`.
inline Point gated_by(float x, float u, float rate) {
  const float share = sigmoid(u);
  return {x * share, share * (1 + x * rate * (1 - share))};
}

// By Abramowitz and Stegun's formula 26.2.17 for the normal distribution, which is within 1e-7.
inline Point gelu(float x) {
  const float t = 1 / (1 + 0.2316419f * std::fabs(x)), density = 0.39894228f * exponential(-0.5f * x * x);
  const float tail =
      density * t * (0.31938153f + t * (-0.35656378f + t * (1.78147794f + t * (-1.82125598f + t * 1.33027443f))));
  const float share = x < 0 ? tail : 1 - tail;
  return {x * share, share + x * density};
}

// Calls `body(function)`, so that the choice is made outside the loops.
template <class Body>
void with_function(const Activation& activation, Body body) {
  constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;
  switch (activation.function) {
    case Activation::Function::swish:
      return body([slope = activation.slope](float x) { return gated_by(x, slope * x, slope); });
    case Activation::Function::gelu:
      return body([](float x) { return gelu(x); });
    case Activation::Function::gelu_tanh:
      return body([](float x) { return gated_by(x, x * (kLinear + kCubic * x * x), kLinear + 3 * kCubic * x * x); });
    case Activation::Function::relu:
      return body([](float x) { return x <= 0 ? Point{0, 0} : Point{x, 1}; });
    case Activation::Function::relu_squared:
      return body([](float x) { return x <= 0 ? Point{0, 0} : Point{x * x, 2 * x}; });
  }
}

// One row of the first projection, with its gates before its ups. With no gate, the ups are ones.
class Halves {
 public:
  Halves(Activation::Gate layout, size_t width)
      : is_zipped_(layout == Activation::Gate::even_columns),
        width_(width),
        halves_(2 * width, 1),
        zipped_(2 * width) {}

  float* gates() { return halves_.data(); }
  float* ups() { return halves_.data() + width_; }

  void read(const View& from, size_t row) {
    read_row(is_zipped_ ? zipped_.data() : gates(), from, row);
    for (size_t i = 0, count = is_zipped_ ? width_ : 0; i < count; ++i)
      gates()[i] = zipped_[2 * i], ups()[i] = zipped_[2 * i + 1];
  }
  void write(const View& to, size_t row) {
    for (size_t i = 0, count = is_zipped_ ? width_ : 0; i < count; ++i)
      zipped_[2 * i] = gates()[i], zipped_[2 * i + 1] = ups()[i];
    write_row(to, row, is_zipped_ ? zipped_.data() : gates());
  }

 private:
  bool is_zipped_;
  size_t width_;
  Floats halves_, zipped_;
};

inline float at_most(float x, float limit) { return x > limit ? limit : x; }
inline float within(float x, float limit) { return x < -limit ? -limit : at_most(x, limit); }

}  // namespace

void Activation::forward(const View& inner, const View& projected, const float* weights, int threads) const {
  const size_t width = inner.columns;
  share_rows(inner.rows, width, threads, [&](size_t first, size_t end) {
    Halves in(gate, width);
    Floats out(width);
    vectorised([&, limit = limit, offset = offset] {
      for (size_t row = first; row < end; ++row) {
        in.read(projected, row);
        const float weight = weights ? weights[row] : 1, *gates = in.gates(), *ups = in.ups();
        with_function(*this, [=, values = out.data()](auto function) {
#pragma omp simd
          for (size_t i = 0; i < width; ++i)
            values[i] = function(at_most(gates[i], limit)).value * (within(ups[i], limit) + offset) * weight;
        });
        write_row(inner, row, out.data());
      }
    });
  });
}

void Activation::backward(const View& grad_projected, float* grad_weights, const View& inner, const View& projected,
                          const float* weights, int threads) const {
  const size_t width = inner.columns;
  share_rows(inner.rows, width, threads, [&](size_t first, size_t end) {
    Halves in(gate, width), grad(gate, width);
    Floats given(width), out(width);
    vectorised([&, limit = limit, offset = offset] {
      for (size_t row = first; row < end; ++row) {
        in.read(projected, row);
        read_row(given.data(), inner, row);
        const float weight = weights ? weights[row] : 1, *gates = in.gates(), *ups = in.ups();
        float *grad_gates = grad.gates(), *grad_ups = grad.ups(), *grads = given.data(), *values = out.data();
        with_function(*this, [=](auto function) {
#pragma omp simd
          for (size_t i = 0; i < width; ++i) {
            const float gate = gates[i], up = ups[i], factor = within(up, limit) + offset, grad = grads[i];
            const float value = function(at_most(gate, limit)).value, slope = function(at_most(gate, limit)).slope;
            grad_gates[i] = gate > limit ? 0 : grad * weight * slope * factor;
            grad_ups[i] = std::fabs(up) > limit ? 0 : grad * weight * value;
            grads[i] = grad * (value * factor);
            values[i] = value * factor * weight;
          }
        });
        if (grad_weights) grad_weights[row] = sum_of(width, [=](size_t i) { return grads[i]; });
        grad.write(grad_projected, row);
        write_row(inner, row, values);
      }
    });
  });
}

}  // namespace spola
