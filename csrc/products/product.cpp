// A product is cut into blocks of its result. A block's sums run in passes over some steps. In a pass, each panel of
// the right operands is packed into the second-level cache, and every tile of the block's rows is multiplied with it.
#include "products/product.hpp"

#include <algorithm>
#include <memory>

#include "kernels/tasks.hpp"

namespace spola {
namespace {

constexpr size_t kBlockRows = 512, kBlockColumns = 1024;
constexpr size_t kTermSteps = 512;  // Of one term in a pass.
constexpr size_t kPassSteps = 640;  // With room for narrow terms, such as an adapter's and a bias.
constexpr size_t kPassTerms = 4;

constexpr size_t parts(size_t whole, size_t each) { return (whole + each - 1) / each; }

// Pages that no product has reached take no memory.
struct alignas(64) Workspace {
  Word panel[kPassSteps * kPanel];
  Word left[kPassSteps * kBlockRows];
  float sums[(kBlockRows + kTileRows) * kBlockColumns];

  static Workspace& of_this_thread() {
    thread_local const std::unique_ptr<Workspace> own(new Workspace);
    return *own;
  }
};

struct Block {
  const Product* product;
  size_t row, rows, column, columns;
};

class Pass {
 public:
  Pass(const Unit& unit, const Product& product, const View& out) : unit_(unit), product_(product), out_(out) {}

  // Takes a term of at most kTermSteps steps. If this pass is full, it runs, and the term starts the next.
  void add(const Term& term) {
    const size_t steps = parts(term.left.columns, unit_.depth);
    if (count_ == kPassTerms || steps_ + steps > kPassSteps) run(false, &term.right);
    Word* packed = nullptr;
    if (!is_usable_in_place(term.left)) {
      packed = space_.left + steps_ * kBlockRows;
      for (size_t row = 0; row < out_.rows; row += kPanel)
        unit_.pack(packed + row * steps, term.left.with_rows(row, std::min(kPanel, out_.rows - row)).transposed());
    }
    terms_[count_++] = {term, steps, packed};
    steps_ += steps;
  }

  // `then` is the right operand that will be packed after this pass, if that is known.
  void run(bool is_last, const Operand* then) {
    for (size_t column = 0; column < out_.columns; column += kPanel) {
      const View out = out_.with_columns(column, std::min(kPanel, out_.columns - column));
      const size_t width = padded(out.columns), next = column + out.columns;
      Word* panel = space_.panel;
      for (const Held& held : terms()) {
        held.term.right.with_columns(column, out.columns).pack(unit_, panel);
        panel += held.steps * width;
      }
      const size_t calls = out.rows / kTileRows * steps_ / Prefetcher::kSteps;
      Prefetcher ahead;
      if (count_ && next < out_.columns) {
        ahead = panel_at(terms_[0].term.right, next).prefetcher(calls);
      } else if (then) {
        ahead = panel_at(*then, 0).prefetcher(calls);
      }
      // Sums that need not outlast this pass stay in the first-level cache.
      const bool keeps = goes_on_ || !is_last;
      float* kept = space_.sums + column * (out.rows + 1);
      for (size_t row = 0, rows; row < out.rows; row += rows) {
        rows = std::min({kTileRows, kPanel - row % kPanel, out.rows - row});
        Steps left[kPassTerms];
        for (size_t i = 0; i < count_; ++i) left[i] = steps_of(terms_[i], row);
        float* sums = keeps ? kept + row * width : space_.sums;
        const View target = out.with_rows(row, rows);
        Prefetcher to_store = is_last ? Prefetcher(target, steps_ / Prefetcher::kSteps) : Prefetcher();
        unit_.multiply({{left, count_}, space_.panel, rows, width, sums, goes_on_, ahead, to_store});
        if (is_last) unit_.store(target, sums, product_.scale, product_.adds);
      }
    }
    goes_on_ = true, count_ = steps_ = 0;
  }

 private:
  struct Held {
    Term term;
    size_t steps;
    const Word* packed;  // Its left operand in panels of rows, or null.
  };

  std::span<const Held> terms() const { return {terms_, count_}; }

  Operand panel_at(const Operand& right, size_t column) const {
    const Operand columns = right.with_columns(column, std::min(kPanel, right.columns() - column));
    return columns.with_rows(0, std::min(right.rows(), kTermSteps * unit_.depth));
  }

  bool is_usable_in_place(const View& left) const {
    return left.type == unit_.type() && left.column_stride == 1 && left.columns % unit_.depth == 0 &&
           left.row_stride % unit_.depth == 0;
  }

  Steps steps_of(const Held& held, size_t row) const {
    if (!held.packed) return {held.term.left.at(row), held.term.left.row_stride / unit_.depth, 1, held.steps};
    const size_t first = row - row % kPanel;
    return {held.packed + first * held.steps + row % kPanel, 1, padded(std::min(kPanel, out_.rows - first)),
            held.steps};
  }

  const Unit& unit_;
  const Product& product_;
  const View out_;
  Workspace& space_ = Workspace::of_this_thread();
  Held terms_[kPassTerms];
  size_t count_ = 0, steps_ = 0;
  bool goes_on_ = false;
};

void multiply(const Unit& unit, const Block& block, const Block* next = nullptr) {
  const Product& product = *block.product;
  Pass pass(unit, product, product.out.with_rows(block.row, block.rows).with_columns(block.column, block.columns));
  for (const Term& term : product.terms) {
    const View left = term.left.with_rows(block.row, block.rows);
    const Operand right = term.right.with_columns(block.column, block.columns);
    for (size_t first = 0, most = kTermSteps * unit.depth; first < left.columns; first += most) {
      const size_t depth = std::min(most, left.columns - first);
      pass.add({left.with_columns(first, depth), right.with_rows(first, depth)});
    }
  }
  if (!next || next->product->terms.empty()) return pass.run(true, nullptr);
  const Operand then = next->product->terms[0].right.with_columns(next->column, next->columns);
  pass.run(true, &then);
}

double cost(const Product& product, size_t rows, size_t columns) {
  size_t depth = 0;
  for (const Term& term : product.terms) depth += term.left.columns;
  return static_cast<double>(rows) * columns * depth;
}

// Calls `take(block)` for blocks of about equal size, which cost at most `most` unless they are a panel square.
template <class Take>
void cut(const Product& product, double most, Take take) {
  const auto even = [](size_t whole, size_t count) { return parts(parts(whole, count), kPanel) * kPanel; };
  const View& out = product.out;
  if (out.rows == 0 || out.columns == 0) return;
  size_t rows = even(out.rows, parts(out.rows, kBlockRows));
  size_t columns = even(out.columns, parts(out.columns, kBlockColumns));
  while (cost(product, rows, columns) > most && std::max(rows, columns) > kPanel) {
    size_t& longer = columns >= rows ? columns : rows;
    longer = even(longer, 2);
  }
  for (size_t column = 0; column < out.columns; column += columns)
    for (size_t row = 0; row < out.rows; row += rows)
      take(Block{&product, row, std::min(rows, out.rows - row), column, std::min(columns, out.columns - column)});
}

constexpr double kAnyCost = 1e300, kLeastCost = 1 << 22;

}  // namespace

void multiply(const Unit& unit, const Product& product) {
  cut(product, kAnyCost, [&](const Block& block) { multiply(unit, block); });
}

void multiply(const Unit& unit, std::span<const Product> products, int threads) {
  double total = 0;
  for (const Product& product : products) total += cost(product, product.out.rows, product.out.columns);
  // Several products are experts, whose load is uneven enough that another rank may come to help.
  const double most = threads == 1 && products.size() == 1 ? kAnyCost : std::max(kLeastCost, total / (8 * threads));
  std::vector<Block> blocks;
  for (const Product& product : products) cut(product, most, [&](const Block& block) { blocks.push_back(block); });
  share_tasks(blocks.size(), threads, [&](size_t index) {
    multiply(unit, blocks[index], index + threads < blocks.size() ? &blocks[index + threads] : nullptr);
  });
}

}  // namespace spola
