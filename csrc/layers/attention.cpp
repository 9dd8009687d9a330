// Scores exist for one strip of queries at a time, and only against the keys that the strip can see.
#include "kernels/tasks.hpp"
#include "layers/floats.hpp"
#include "layers/layers.hpp"
#include "products/product.hpp"

namespace spola {
namespace {

// Queries [query, query + queries) and the keys [key, query + queries).
struct Strip {
  size_t query, queries, key;

  size_t keys() const { return query + queries - key; }
  View of_queries(const View& whole) const { return whole.with_rows(query, queries); }
  View of_keys(const View& whole) const { return whole.with_rows(key, keys()); }
};

// A strip ends with its example, whose results therefore do not depend on where in a sample it lies. A short strip
// wastes less above the diagonal, and a tall one packs the keys less often.
Strip strip_at(size_t query, const int64_t* first_keys, size_t length) {
  const auto key = static_cast<size_t>(first_keys[query]);
  const size_t most = std::min(length, query + (query - key < 1024 ? kPanel : 3 * kPanel));
  size_t end = query + 1;
  while (end < most && static_cast<size_t>(first_keys[end]) < end) ++end;
  return {query, end - query, key};
}

// A thread's memory for one matrix at a time.
class Room {
 public:
  // A number for each query and key of a strip. The stride is no power of two, at which rows would share cache sets.
  View of(const Strip& strip, Type type) {
    const size_t stride = (strip.keys() + 63) / 64 * 64 + 32;
    return {take(strip.queries * stride), type, strip.queries, strip.keys(), stride};
  }

  View zeros(size_t rows, size_t columns) {
    float* values = take(rows * padded(columns));
    std::fill_n(values, rows * padded(columns), 0.f);
    return {values, Type::float32, rows, columns, padded(columns)};
  }

 private:
  float* take(size_t count) {
    if (count + 16 > floats_.size()) floats_ = Floats(count + count / 2 + 16);
    return floats_.data() + -reinterpret_cast<uintptr_t>(floats_.data()) % 64 / sizeof(float);
  }

  Floats floats_;
};

// One head of one sample.
struct Head {
  Head(const SpanAttention& attention, size_t number)
      : unit(attention.unit),
        scale(attention.scale),
        sample(number / attention.query.shape[1]),
        head(number % attention.query.shape[1]),
        query(attention.query(sample, head)),
        key(attention.key(sample, head / (attention.query.shape[1] / attention.key.shape[1]))),
        value(attention.value(sample, head / (attention.query.shape[1] / attention.key.shape[1]))),
        first_keys(attention.first_keys + sample * query.rows),
        totals(attention.totals + number * query.rows),
        sink(attention.sinks ? attention.sinks[head] : -INFINITY) {}

  void product(const View& result, const View& left, const View& right, float by = 1, bool adds = false) const {
    const Term term{left, right};
    multiply(unit, Product{result, {&term, 1}, by, adds});
  }

  // Row `row` of a strip's `scores`, in which the keys that its query does not see have become -inf. Whole vectors
  // from the row's start may be used.
  float* masked(const View& scores, const Strip& strip, size_t row) const {
    float* values = static_cast<float*>(scores.at(row));
    std::fill(values, values + (first_keys[strip.query + row] - strip.key), -INFINITY);
    std::fill(values + (strip.query + row + 1 - strip.key), values + padded(scores.columns), -INFINITY);
    return values;
  }

  const Unit& unit;
  float scale;
  size_t sample, head;
  View query, key, value;
  const int64_t* first_keys;
  float* totals;
  float sink;
};

thread_local Room scores_room, shares_room, grads_room, narrow_grads_room, key_sums_room, value_sums_room;

void attend(const Head& head, const Strip& strip, const View& out) {
  const View scores = scores_room.of(strip, Type::float32), shares = shares_room.of(strip, head.unit.type());
  head.product(scores, strip.of_queries(head.query), strip.of_keys(head.key).transposed(), head.scale);
  vectorised([&, count = padded(strip.keys())] {
    for (size_t row = 0; row < strip.queries; ++row) {
      float* values = head.masked(scores, strip, row);
      const float top = std::max(largest(values, count), head.sink);
      for (size_t i = 0; i < count; ++i) values[i] = exponential(values[i] - top);
      const float sum = sum_of(count, [=](size_t i) { return values[i]; }) + exponential(head.sink - top);
      head.totals[strip.query + row] = top + std::log(sum);
      head.unit.store(shares.with_rows(row, 1), values, 1 / sum, false);
    }
  });
  head.product(strip.of_queries(out), shares, strip.of_keys(head.value));
}

// Gives the strip's part of the sink's gradient.
float attend_back(const Head& head, const Strip& strip, const View& grad_query, const View& grad_key,
                  const View& grad_value, const View& grad_out) {
  const View scores = scores_room.of(strip, Type::float32), shares = shares_room.of(strip, head.unit.type());
  const View grads = grads_room.of(strip, Type::float32), narrow = narrow_grads_room.of(strip, head.unit.type());
  const View queries = strip.of_queries(head.query), keys = strip.of_keys(head.key), given = strip.of_queries(grad_out);
  head.product(scores, queries, keys.transposed(), head.scale);
  head.product(grads, given, strip.of_keys(head.value).transposed());
  float grad_sink = 0;
  vectorised([&, count = padded(strip.keys())] {
    for (size_t row = 0; row < strip.queries; ++row) {
      float *values = head.masked(scores, strip, row), *own = static_cast<float*>(grads.at(row));
      std::fill(own + strip.keys(), own + count, 0.f);
      const float total = head.totals[strip.query + row];
      for (size_t i = 0; i < count; ++i) values[i] = exponential(values[i] - total);
      const float mean = sum_of(count, [=](size_t i) { return values[i] * own[i]; });
      grad_sink -= exponential(head.sink - total) * mean;
#pragma omp simd
      for (size_t i = 0; i < count; ++i) own[i] = values[i] * (own[i] - mean);
      head.unit.store(shares.with_rows(row, 1), values, 1, false);
      head.unit.store(narrow.with_rows(row, 1), own, head.scale, false);
    }
  });
  head.product(strip.of_queries(grad_query), narrow, keys);
  head.product(strip.of_keys(grad_key), narrow.transposed(), queries, 1, true);
  head.product(strip.of_keys(grad_value), shares.transposed(), given, 1, true);
  return grad_sink;
}

template <class Take>
void in_strips(const Head& head, Take take) {
  for (size_t query = 0; query < head.query.rows;) {
    const Strip strip = strip_at(query, head.first_keys, head.query.rows);
    take(strip);
    query += strip.queries;
  }
}

}  // namespace

void SpanAttention::forward(const Stack& out, int threads) const {
  share_tasks(query.shape[0] * query.shape[1], threads, [&](size_t number) {
    const Head head(*this, number);
    in_strips(head, [&](const Strip& strip) { attend(head, strip, out(head.sample, head.head)); });
  });
}

void SpanAttention::backward(const Stack& grad_query, const Stack& grad_key, const Stack& grad_value, float* grad_sinks,
                             const Stack& grad_out, int threads) const {
  share_tasks(query.shape[0] * query.shape[1], threads, [&](size_t number) {
    const Head head(*this, number);
    const auto own = [&](const Stack& stack) { return stack(head.sample, head.head); };
    const size_t length = head.key.rows;
    const View key_sums = key_sums_room.zeros(length, head.key.columns);
    const View value_sums = value_sums_room.zeros(length, head.value.columns);
    float grad_sink = 0;
    in_strips(head, [&](const Strip& strip) {
      grad_sink += attend_back(head, strip, own(grad_query), key_sums, value_sums, own(grad_out));
    });
    if (grad_sinks) grad_sinks[number] = grad_sink;
    unit.store(own(grad_key), static_cast<float*>(key_sums.data), 1, false);
    unit.store(own(grad_value), static_cast<float*>(value_sums.data), 1, false);
  });
}

}  // namespace spola
