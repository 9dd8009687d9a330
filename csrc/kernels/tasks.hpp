// Shares numbered tasks among threads. Each takes the next one that is left, so uneven tasks even out.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <exception>

#include "kernels/borrowers.hpp"

namespace spola {

// The `threads` are torch's: its OpenMP library is already loaded, and serves us too.
template <class Task>
void share_tasks(size_t count, int threads, Task task) {
  std::atomic<size_t> next = 0;
  std::exception_ptr failure;  // None may leave its thread.
  std::once_flag has_failed;
  const Borrowers::Work work = [&] {
    const size_t index = next++;
    try {
      if (index < count) task(index);
    } catch (...) {
      std::call_once(has_failed, [&] { failure = std::current_exception(); });
    }
    return index < count;
  };
  auto borrowers = count > 1 ? Borrowers::of_this_thread().lock() : nullptr;
  if (borrowers && !borrowers->is_in_own_process()) borrowers = nullptr;
  if (borrowers) borrowers->begin(work);
  threads = static_cast<int>(std::clamp<size_t>(count, 1, threads));
#pragma omp parallel num_threads(threads) if (threads > 1)
  do {
    if (borrowers && next + threads < count) borrowers->recruit();
  } while (work());
  if (borrowers) borrowers->end();
  if (failure) std::rethrow_exception(failure);
}

// Calls `block(first, end)` over `rows` rows of `width` elements, in pieces that are worth a task.
template <class Block>
void share_rows(size_t rows, size_t width, int threads, Block block) {
  const size_t each = std::max<size_t>(1, (1 << 15) / std::max<size_t>(1, width));
  share_tasks((rows + each - 1) / each, threads, [&](size_t i) { block(i * each, std::min(rows, (i + 1) * each)); });
}

}  // namespace spola
