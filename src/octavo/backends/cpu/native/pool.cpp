#include "pool.h"

#include <unistd.h>

#include <chrono>

namespace OCTAVO_ISA {
namespace {

// Long enough to bridge the Python between two steps, and short enough to cost nothing when idle.
constexpr auto kSpinTime = std::chrono::microseconds(300);

// Waits a moment, and now and then lets a thread that shares the core run. True if it did that.
bool relax(unsigned spins) {
#if defined(__SSE2__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("isb");  // `yield` takes no time on most cores
#endif
  if (spins % 256) return false;
  std::this_thread::yield();
  return true;
}

}  // namespace

Pool::Pool(int threads)
    : threads_(threads), process_(getpid()), workers_(new std::vector<std::thread>) {
  try {
    for (int i = 1; i < threads; ++i) workers_->emplace_back([this] { serve(); });
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() {
  if (getpid() == process_) {
    stop();
  } else {
    (void)workers_.release();  // a forked child has none of the threads, and did all tasks itself
  }
}

void Pool::stop() {
  stopping_ = true;
  ++alarm_;
  alarm_.notify_all();
  for (auto& worker : *workers_) worker.join();
}

void Pool::share(int count, const void* task, Call call) {
  count_ = count, task_ = task, call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  unclaimed_ = count;
  if (sleepers_) {
    ++alarm_;
    alarm_.notify_all();
  }
  while (take_one()) continue;
  for (unsigned spins = 1; unfinished_.load(std::memory_order_acquire); ++spins) relax(spins);
  if (failed_.load(std::memory_order_relaxed) && failed_.exchange(false)) throw std::bad_alloc();
}

bool Pool::take_one() {
  int left = unclaimed_.load(std::memory_order_relaxed);
  while (left && !unclaimed_.compare_exchange_weak(left, left - 1, std::memory_order_acquire))
    continue;
  if (!left) return false;
  try {
    call_(task_, count_ - left);  // the job cannot end, nor its fields change, before this does
  } catch (const std::bad_alloc&) {
    failed_ = true;
  }
  unfinished_.fetch_sub(1, std::memory_order_release);
  return true;
}

void Pool::serve() {
  using Clock = std::chrono::steady_clock;
  [[maybe_unused]] FlushSubnormals flush;
  while (!stopping_) {
    while (take_one()) continue;
    auto deadline = Clock::now() + kSpinTime;
    for (unsigned spins = 1; !unclaimed_.load(std::memory_order_relaxed); ++spins) {
      if (!relax(spins) || Clock::now() < deadline) continue;
      int alarm = alarm_;
      ++sleepers_;
      if (!unclaimed_ && !stopping_) alarm_.wait(alarm);
      --sleepers_;
      break;
    }
  }
}

}  // namespace OCTAVO_ISA
