// Row kernels. Each has its reference in spola/kernels/rows/reference.py.
#pragma once

#include <span>
#include <vector>

#include "kernels/element.hpp"
#include "shm/copy.hpp"

namespace spola {

// A contiguous array of any float type, or none.
struct Floats {
  const void* data;
  Type type;

  template <class W>
  std::vector<W> as(size_t count) const {
    std::vector<W> values(count);
    with_float(type, [&]<class T>(T) {
      for (size_t i = 0; i < count; ++i) values[i] = static_cast<W>(Wide<T>(static_cast<const T*>(data)[i]));
    });
    return values;
  }
};

// The rows that make up one token, in slot order.
template <class T, bool kWeighted>
class Terms {
 public:
  Terms(Floats weights, size_t tokens, size_t slots) : rows_(slots), later_(slots), factors_(slots) {
    if constexpr (kWeighted) weights_ = weights.as<Wide<T>>(tokens * slots);
  }

  // `position` is token * slots + slot. A row that is needed `later` is fetched while this one is read, since the
  // processor's own prefetcher starts anew at every row.
  void add(const void* row, size_t position, const void* later = nullptr) {
    later_[count_] = later ? later : row;
    if constexpr (kWeighted) factors_[count_] = weights_[position];
    rows_[count_++] = static_cast<const T*>(row);
  }

  // From zero, rounding each product and each sum, and casting once. Leaves no terms.
  void sum_into(T* out, size_t width) {
    constexpr size_t kLength = 256 / sizeof(Wide<T>);
    if (count_ == 0) return void(std::fill_n(out, width, T(0.0f)));
    vectorised([out, width, rows = rows_.data(), later = later_.data(), factors = factors_.data(), count = count_] {
      in_blocks<kLength>(width, [=](size_t start, auto length) {
        Wide<T> total[kLength];
        const auto factor = [=](size_t term) { return kWeighted ? factors[term] : 1; };
        for (size_t term = 0; term < count; ++term)
          for (size_t byte = 0; byte < kLength * sizeof(T); byte += kLine)
            prefetch(later[term], start * sizeof(T) + byte);
        load_block(rows[0] + start, length,
                   [&, f = factor(0)](size_t lane, auto value) { total[lane] = 0 + f * value; });
        for (size_t term = 1; term < count; ++term)
          load_block(rows[term] + start, length,
                     [&, f = factor(term)](size_t lane, auto value) { total[lane] += f * value; });
        store_block(out + start, length, total);
      });
    });
    count_ = 0;
  }

 private:
  std::vector<Wide<T>> weights_;
  std::vector<const T*> rows_;
  std::vector<const void*> later_;
  std::vector<Wide<T>> factors_;
  size_t count_ = 0;
};

// Calls `body(T{}, terms)` with the Terms for rows of `type`.
template <class Body>
void with_terms(Type type, Floats weights, size_t tokens, size_t slots, Body body) {
  with_float(type, [&]<class T>(T) {
    if (weights.data) return body(T{}, Terms<T, true>(weights, tokens, slots));
    return body(T{}, Terms<T, false>(weights, tokens, slots));
  });
}

// A stable counting sort into bins that are `room` places long, or as long as their count rounded up to `align`.
// `counts` has one more entry than there are bins, for the keys that are neither a bin's nor -1.
inline void sort_keys(std::span<const int64_t> keys, int64_t* places, std::span<int64_t> sources,
                      std::span<int64_t> counts, size_t align, size_t room) {
  const size_t bins = counts.size() - 1;
  std::ranges::fill(counts, 0);
  std::ranges::fill(sources, -1);
  for (const int64_t key : keys) counts[std::min<size_t>(key, bins)] += key != -1;
  std::vector<size_t> next(bins + 1), ends(bins + 1);
  for (size_t bin = 0, end = 0; bin < bins; ++bin) {
    next[bin] = end;
    end += room ? room : round_up(counts[bin], align);
    ends[bin] = std::min(end, sources.size());
  }
  for (size_t i = 0; i < keys.size(); ++i) {
    const size_t bin = std::min<size_t>(keys[i], bins);
    places[i] = next[bin] < ends[bin] ? next[bin]++ : -1;
    if (places[i] >= 0) sources[places[i]] = i;
  }
}

// out[r] = source[index[r]], or zeros for a negative index.
inline void gather_rows(std::byte* out, const std::byte* source, std::span<const int64_t> index, size_t row_bytes) {
  const Filler fill(index.size() * row_bytes);
  for (size_t row = 0; row < index.size(); ++row)
    if (index[row] < 0)
      std::fill_n(out + row * row_bytes, row_bytes, std::byte{});
    else
      fill(out + row * row_bytes, source + index[row] * row_bytes, row_bytes);
}

// out[t] = the sum over k of weights[t, k] * rows[index[t, k]], without the slots whose index is negative.
inline void sum_slots(void* out, const void* rows, Type type, size_t width, const int64_t* index, Floats weights,
                      size_t tokens, size_t slots) {
  with_terms(type, weights, tokens, slots, [&]<class T>(T, auto terms) {
    for (size_t token = 0; token < tokens; ++token) {
      for (size_t position = token * slots; position < (token + 1) * slots; ++position)
        if (index[position] >= 0) terms.add(static_cast<const T*>(rows) + index[position] * width, position);
      terms.sum_into(static_cast<T*>(out) + token * width, width);
    }
  });
}

// The backward pass of weighting rows: dots[r] = grads[r] . rows[r], and then grads[r] *= weights[r].
inline void weigh_back(void* grads, const void* rows, Type type, size_t count, size_t width, Floats weights,
                       void* dots) {
  with_float(type, [&]<class T>(T) {
    constexpr size_t kLength = 128 / sizeof(Wide<T>);
    const auto factors = weights.as<Wide<T>>(count);
    for (size_t index = 0; index < count; ++index)
      vectorised([=, factor = factors[index]] {
        T* grad = static_cast<T*>(grads) + index * width;
        const T* row = static_cast<const T*>(rows) + index * width;
        Wide<T> sums[kLength] = {};
        in_blocks<kLength>(width, [&](size_t start, auto length) {
          Wide<T> lanes[kLength];
          load_block(grad + start, length, [&](size_t lane, auto value) { lanes[lane] = value; });
          load_block(row + start, length, [&](size_t lane, auto value) { sums[lane] += lanes[lane] * value; });
          for (size_t lane = 0; lane < length; ++lane) lanes[lane] *= factor;
          store_block(grad + start, length, lanes);
        });
        Wide<T> dot = 0;
        for (const Wide<T> sum : sums) dot += sum;
        static_cast<Wide<T>*>(dots)[index] = dot;
      });
  });
}

}  // namespace spola
