// MultiSlot text: a line is a sample, which has a count and that many values for each slot.
#pragma once

#include <charconv>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <vector>

namespace spola {

// One slot's values over many samples.
struct Column {
  bool floats;
  size_t size;  // The count that every sample must have; 0 allows any.
  std::vector<uint64_t> ids{};
  std::vector<float> reals{};
  std::vector<int64_t> bounds{0};  // Of the samples among the values.
};

class SlotParser {
 public:
  enum class Fault { none, count, size, value, extra };

  explicit SlotParser(std::vector<Column> empty) : columns(std::move(empty)) {}

  // Appends the samples of whole lines; the text must end with '\n'. Stops at the first fault.
  Fault parse(std::string_view text) {
    end_ = text.data() + text.size();
    for (at_ = text.data(); at_ < end_; ++at_, ++lines) {
      if (skip_blanks(); *at_ == '\n') continue;
      for (slot = 0; slot < columns.size(); ++slot) {
        Column& column = columns[slot];
        const char* start = at_;
        uint64_t count;
        if (*at_ == '-' || !read(count)) return Fault::count;
        if (column.size && count != column.size) return at_ = start, Fault::size;
        if (!(column.floats ? read(column.reals, count) : read(column.ids, count))) return Fault::value;
        column.bounds.push_back(column.bounds.back() + static_cast<int64_t>(count));
      }
      if (*at_ != '\n') return Fault::extra;
    }
    return Fault::none;
  }

  const char* position() const { return at_; }  // After a fault, the start of its word.

  std::vector<Column> columns;
  size_t lines = 0, slot = 0;  // The lines that are done, and the slot of a fault.

 private:
  static bool is_blank(char letter) { return letter == ' ' || letter == '\t' || letter == '\r'; }

  // No loop here looks for the end of the text: each stops at the '\n' before it.
  void skip_blanks() {
    while (is_blank(*at_)) ++at_;
  }

  bool end_word(const char* end) {
    if (!is_blank(*end) && *end != '\n') return false;
    at_ = end;
    skip_blanks();
    return true;
  }

  template <class T>
  bool read(std::vector<T>& values, uint64_t count) {
    for (T value; count > 0; --count) {
      if (!read(value)) return false;
      values.push_back(value);
    }
    return true;
  }

  // Unsigned, or signed with the same bits.
  bool read(uint64_t& value) {
    const bool negative = *at_ == '-';
    const char *start = at_ + (negative || *at_ == '+'), *end = start;
    for (value = 0; static_cast<unsigned>(*end - '0') < 10; ++end) value = value * 10 + (*end - '0');
    if (end == start) return false;
    while (end - start > 20 && *start == '0') ++start;
    if (end - start > 20 || (end - start == 20 && std::memcmp(start, "18446744073709551615", 20) > 0)) return false;
    if (negative && value > uint64_t{1} << 63) return false;
    if (negative) value = -value;
    return end_word(end);
  }

  // Through a double, so that a tiny number becomes zero instead of an error.
  bool read(float& value) {
    double wide;
    const auto [end, error] = std::from_chars(at_ + (*at_ == '+' && at_[1] != '-'), end_, wide);
    if (error != std::errc{}) return false;
    value = static_cast<float>(wide);
    return std::isinf(value) == std::isinf(wide) && end_word(end);
  }

  const char *at_ = nullptr, *end_ = nullptr;
};

}  // namespace spola
