#pragma once

#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "simd.h"

namespace OCTAVO_ISA {

// Memory that one thread reuses from task to task. It starts as zeros, and only grows.
class Scratch {
 public:
  template <class T>
  T* get(size_t count) {
    size_t lines = (count * sizeof(T) + kLine - 1) / kLine;
    if (lines > lines_.size()) lines_ = std::vector<Line>(lines);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(kLine) Line {
    char bytes[kLine];
  };
  std::vector<Line> lines_;
};

// Subnormal results are slow on some processors. Every thread that computes flushes them alike.
class FlushSubnormals {
#ifdef __SSE2__
 public:
  FlushSubnormals() { _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

// Threads that take tasks from a counter. A job ends when its tasks are done, not when every
// thread has shown up, so a thread that the system keeps waiting holds nobody back.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return threads_; }

  // Calls task(0) to task(count - 1), started in that order. The caller takes part.
  template <class F>
  void run(int count, const F& task) {
    if (count <= 1 || threads_ == 1) {
      for (int i = 0; i < count; ++i) task(i);
    } else {
      share(count, &task, [](const void* f, int i) { (*static_cast<const F*>(f))(i); });
    }
  }

  // The same for cheap items, `grain` of them to a task.
  template <class F>
  void run(int count, int grain, const F& item) {
    run(ceil_div(count, grain), [&](int task) {
      for (int i = task * grain; i < std::min(count, (task + 1) * grain); ++i) item(i);
    });
  }

 private:
  using Call = void (*)(const void*, int);
  void share(int count, const void* task, Call call);
  bool take_one();
  void serve();
  void stop();

  alignas(kLine) std::atomic<int> unclaimed_{0};
  int count_ = 0;
  const void* task_ = nullptr;
  Call call_ = nullptr;
  alignas(kLine) std::atomic<int> unfinished_{0};
  alignas(kLine) std::atomic<int> sleepers_{0};
  std::atomic<int> alarm_{0};
  std::atomic<bool> stopping_{false}, failed_{false};
  int threads_, process_;
  std::unique_ptr<std::vector<std::thread>> workers_;
};

}  // namespace OCTAVO_ISA
