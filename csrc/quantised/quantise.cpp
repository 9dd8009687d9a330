// Rounds weights to int8 or int4. No step depends on the instruction set, so every processor gives the same bits.
#include "kernels/tasks.hpp"
#include "quantised/matrix.hpp"

namespace spola {
namespace {

constexpr int kTrials = 16;

// To the nearest whole number from `least` to `most`, ties to even. NaN gives `least`.
float nearest(float value, float least, float most) {
  const float above = value > least ? value : least;
  return ((above < most ? above : most) + 0x1.8p23f) - 0x1.8p23f;
}

// Sixteen codes are so few that it pays to clip the largest weight, or to leave room above it. Each trial takes that
// weight to another place near -8, and fits a scale to the codes that follow. The least squared error wins.
float int4_scale(const float* run, float extreme) {
  float places[kTrials], products[kTrials] = {}, squares[kTrials] = {};
  for (int trial = 0; trial < kTrials; ++trial) places[trial] = -6.75f - 0.1875f * trial;
  for (size_t i = 0; i < kRun; ++i) {
    const float share = run[i] / extreme;
#pragma omp simd
    for (int trial = 0; trial < kTrials; ++trial) {
      const float code = nearest(share * places[trial], -8, 7);
      products[trial] += code * share, squares[trial] += code * code;
    }
  }
  float gains[kTrials];
  for (int trial = 0; trial < kTrials; ++trial) gains[trial] = products[trial] * products[trial] / squares[trial];
  const size_t best = std::ranges::max_element(gains) - gains;
  return products[best] / squares[best] * extreme;
}

template <Code kCode>
void quantise_run(uint8_t* codes, BFloat16& stored, const float* run) {
  uint32_t largest = 0;  // By its bits, with the sign last. NaN beats all, and so reaches the scale.
  for (size_t i = 0; i < kRun; ++i) largest = std::max(largest, std::rotl(std::bit_cast<uint32_t>(run[i]), 1));
  const float extreme = std::bit_cast<float>(std::rotr(largest, 1));
  stored = BFloat16(extreme == 0 ? 0 : kCode == Code::int8 ? extreme / 127 : int4_scale(run, extreme));
  const float divisor = float(stored) == 0 ? 1 : float(stored), most = kCode == Code::int8 ? 127 : 7;
  int rounded[kRun];
  for (size_t i = 0; i < kRun; ++i) rounded[i] = static_cast<int>(nearest(run[i] / divisor, -most - 1, most));
  for (size_t i = 0; i < kRun * bits_of(kCode) / 8; ++i)
    codes[i] = kCode == Code::int8 ? rounded[i] : (rounded[2 * i] + 8) | (rounded[2 * i + 1] + 8) << 4;
}

template <Code kCode, class T>
void quantise_rows(uint8_t* codes, BFloat16* scales, const View& weights, size_t first, size_t end) {
  const size_t runs = (weights.columns + kRun - 1) / kRun;
  for (size_t row = first; row < end; ++row) {
    const T* from = static_cast<const T*>(weights.at(row));
    in_blocks<kRun>(weights.columns, [&](size_t start, auto length) {
      float run[kRun] = {};
      for (size_t i = 0; i < length; ++i) run[i] = float(from[start + i]);
      const size_t index = row * runs + start / kRun;
      quantise_run<kCode>(codes + index * kRun * bits_of(kCode) / 8, scales[index], run);
    });
  }
}

}  // namespace

void quantise(uint8_t* codes, BFloat16* scales, Code code, const View& weights, int threads) {
  if (code != Code::int8 && code != Code::int4) throw std::invalid_argument("Expected int8 or int4.");
  share_rows(weights.rows, weights.columns, threads, [&](size_t first, size_t end) {
    with_single_or_half(weights.type, [&]<class T>(T) {
      vectorised([&] {
        if (code == Code::int8) return quantise_rows<Code::int8, T>(codes, scales, weights, first, end);
        quantise_rows<Code::int4, T>(codes, scales, weights, first, end);
      });
    });
  });
}

}  // namespace spola
