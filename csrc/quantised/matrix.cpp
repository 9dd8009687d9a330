#include "quantised/matrix.hpp"

#include "quantised/codes.hpp"

namespace spola {
namespace {

template <class Set, Code kCode>
void store(float* to, const Run<Set>& run) {
  if constexpr (kUnzips<Set, kCode>) {
    [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
      const Run<Set> zipped{__builtin_shufflevector(run[0], run[1], (kLane / 2 + kLane % 2 * 16)...),
                            __builtin_shufflevector(run[0], run[1], (8 + kLane / 2 + kLane % 2 * 16)...)};
      unrolled<2>([&](int i) { std::memcpy(to + i * Set::kLanes, &zipped[i], sizeof(zipped[i])); });
    }(std::make_integer_sequence<int, 16>{});
  } else {
    unrolled<kRun / Set::kLanes>([&](int i) { std::memcpy(to + i * Set::kLanes, &run[i], sizeof(run[i])); });
  }
}

// `out` is float32, and whole runs wide. Both are copies, which the stores then cannot alias.
template <class Set, Code kCode, class Scale>
void widen_runs(const View out, const Part part, size_t row, size_t column) {
  const size_t runs_in_block = part.block_columns / kRun, first_run = (part.column + column) / kRun;
  const size_t first_left = runs_in_block - first_run % runs_in_block;
  const Scale* scales = static_cast<const Scale*>(part.scales) +
                        (part.row + row) / part.block_rows * part.scale_stride + first_run / runs_in_block;
  const uint8_t* codes = part.codes_at(row, column);
  float* to = static_cast<float*>(out.data);
  for (size_t i = 0, rows_left = part.block_rows - (part.row + row) % part.block_rows; i < out.rows; ++i) {
    const Scale* scale = scales;
    for (size_t at = 0, left = first_left; at < out.columns; at += kRun) {
      Run<Set> run;
      decode<kCode>(Set{}, run, codes + at * bits_of(kCode) / 8, float(*scale));
      store<Set, kCode>(to + at, run);
      if (--left == 0) left = runs_in_block, ++scale;
    }
    if (--rows_left == 0) rows_left = part.block_rows, scales += part.scale_stride;
    codes += part.code_stride, to += out.row_stride;
  }
}

void widen_part(const View& out, const Part& part, size_t row, size_t column, int lanes) {
  const size_t whole = part.has_runs(column) ? out.columns / kRun * kRun : 0;
  if (whole) {
    with_code(part.code, [&]<Code kCode>(CodeTag<kCode>) {
      with_scale(part.scale_type, [&]<class Scale>(Scale) {
        with_widest(lanes, [&]<class Set>(Set) {
          widen_runs<Set, kCode, Scale>(out.with_columns(0, whole), part, row, column);
        });
      });
    });
  }
  for (size_t at = whole; at < out.columns; ++at)
    for (size_t i = 0; i < out.rows; ++i) *static_cast<float*>(out.at(i, at)) = part(row + i, column + at);
}

}  // namespace

float Part::operator()(size_t own_row, size_t own_column) const {
  const size_t i = row + own_row, j = column + own_column, block = i / block_rows * scale_stride + j / block_columns;
  return with_code(code, [&]<Code kCode>(CodeTag<kCode>) { return value_of<kCode>(codes + i * code_stride, j); }) *
         with_scale(scale_type, [&]<class Scale>(Scale) { return float(static_cast<const Scale*>(scales)[block]); });
}

void QuantisedMatrix::widen(const View& out, size_t row, size_t column, int lanes) const {
  if (out.type == Type::float32) {
    return in_parts(row, out.rows, [&](const Part& part, size_t first, size_t count, size_t before) {
      widen_part(out.with_rows(before, count), part, first, column, lanes);
    });
  }
  std::vector<float> line(out.columns);
  for (size_t i = 0; i < out.rows; ++i) {
    widen({line.data(), Type::float32, 1, out.columns, out.columns}, row + i, column, lanes);
    with_single_or_half(out.type, [&]<class T>(T) {
      vectorised(
          [&] { std::ranges::transform(line, static_cast<T*>(out.at(i)), [](float value) { return T(value); }); });
    });
  }
}

}  // namespace spola
