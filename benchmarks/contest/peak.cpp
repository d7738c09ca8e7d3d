// Prints this machine's read bandwidth in bytes a second, and the FLOP/s of each instruction that
// can multiply weights. The one argument is the count of threads.
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#ifdef __x86_64__
#include <immintrin.h>
#define IN_REGISTER "+v"
#else
#define IN_REGISTER "+w"
#endif

namespace {

constexpr size_t kBytes = 1 << 30;  // far more than a processor's caches hold
constexpr size_t kLine = 64, kHugePage = 2 << 20;
constexpr int kChains = 12;  // independent sums, enough to hide an instruction's latency
constexpr long kTurns = 2'500'000;

int threads;

// Keeps the compiler from hoisting, merging or dropping the work on a value.
template <class T>
void opaque(T& value) {
  asm volatile("" : IN_REGISTER(value));
}

template <class Work>
double best_seconds(int trials, Work work) {
  double best = 1e9;
  while (trials--) {
    const auto began = std::chrono::steady_clock::now();
    {
      std::vector<std::jthread> team;
      for (int i = 0; i < threads; ++i) team.emplace_back(work, i);
    }
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - began;
    best = std::min(best, took.count());
  }
  return best;
}

// `step` adds `products` products to each 32-bit lane of a sum.
template <class Vector, class Step>
void report(const char* name, int products, Step step) {
  const double seconds = best_seconds(5, [&](int) {
    Vector sums[kChains] = {}, x = {};
    for (long turn = 0; turn < kTurns; ++turn) {
#pragma GCC unroll 12
      for (Vector& sum : sums) opaque(x), sum = step(sum, x), opaque(sum);
    }
  });
  const double each = 2.0 * products * sizeof(Vector) / 4;
  std::printf("%s %.4g\n", name, each * kChains * kTurns * threads / seconds);
}

// One load from a line fetches all of it. Processors differ in how many streams suit them.
template <int kStreams>
double read_seconds(const char* memory, size_t share) {
  return best_seconds(3, [&](int thread) {
    const size_t length = share / kStreams - 17 * kLine;  // so that streams fall in different sets
    const volatile char* start = memory + thread * share;
    for (size_t at = 0; at < length; at += kLine)
      for (int stream = 0; stream < kStreams; ++stream) (void)start[stream * length + at];
  });
}

void report_bandwidth() {
  const size_t share = (kBytes / threads / kHugePage + 1) * kHugePage, size = share * threads;
  char* memory = static_cast<char*>(std::aligned_alloc(kHugePage, size));
  if (!memory) std::perror("cannot allocate 1 GiB"), std::exit(1);
#ifdef MADV_HUGEPAGE
  madvise(memory, size, MADV_HUGEPAGE);
#endif
  best_seconds(1, [&](int thread) { std::memset(memory + thread * share, 1, share); });
  const double seconds = std::min({read_seconds<1>(memory, share), read_seconds<2>(memory, share),
                                   read_seconds<4>(memory, share), read_seconds<8>(memory, share)});
  std::printf("bandwidth %.4g\n", size / seconds);
}

#ifdef __AMX_BF16__
// `step` multiplies four pairs of tiles. Tiles of zeros would flatter it, since they draw less
// power.
template <class Step>
void report_amx(const char* name, int depth, Step step) {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData)) return;
  static unsigned char config[64] = {1}, values[1024];
  for (int tile = 0; tile < 8; ++tile) config[16 + 2 * tile] = 64, config[48 + tile] = 16;
  for (unsigned char& each : values) each = 0x3c + std::rand() % 4;
  const double seconds = best_seconds(100, [&](int) {
    asm volatile("ldtilecfg (%0); tileloadd (%1,%2), %%tmm4; tileloadd (%1,%2), %%tmm5"
                 :
                 : "r"(config), "r"(values), "r"(64L)
                 : "memory");
    for (long turn = 0; turn < kTurns / 10; ++turn) step();
  });
  std::printf("%s %.4g\n", name, 2.0 * 16 * 16 * depth * 4 * (kTurns / 10) * threads / seconds);
}
#endif

}  // namespace

int main(int count, char** arguments) {
  threads = count > 1 ? std::max(std::atoi(arguments[1]), 1) : 1;
  report_bandwidth();
  using Floats = float __attribute__((vector_size(16)));
  report<Floats>("portable.float", 1, [](Floats sum, Floats x) { return sum + x * x; });
#if defined(__AVX2__) && defined(__FMA__)
  report<__m256>("avx2.float", 1, [](__m256 sum, __m256 x) { return _mm256_fmadd_ps(x, x, sum); });
  report<__m256i>("avx2.int16", 2, [](__m256i sum, __m256i x) {
    return _mm256_add_epi32(sum, _mm256_madd_epi16(x, x));
  });
  report<__m256i>("avx2.int8", 4, [](__m256i sum, __m256i x) {
    return _mm256_add_epi16(sum, _mm256_maddubs_epi16(x, x));
  });
#endif
#ifdef __AVX512BW__
  report<__m512>("avx512.float", 1,
                 [](__m512 sum, __m512 x) { return _mm512_fmadd_ps(x, x, sum); });
  report<__m512i>("avx512.int16", 2, [](__m512i sum, __m512i x) {
    return _mm512_add_epi32(sum, _mm512_madd_epi16(x, x));
  });
  report<__m512i>("avx512.int8", 4, [](__m512i sum, __m512i x) {
    return _mm512_add_epi16(sum, _mm512_maddubs_epi16(x, x));
  });
#endif
#ifdef __AVX512VNNI__
  report<__m512i>("avx512vnni.int16", 2, [](__m512i sum, __m512i x) {
    asm("vpdpwssd %1, %1, %0" : "+v"(sum) : "v"(x));  // the intrinsic makes GCC spill
    return sum;
  });
  report<__m512i>("avx512vnni.int8", 4, [](__m512i sum, __m512i x) {
    asm("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(x));
    return sum;
  });
#endif
#ifdef __AMX_BF16__
  report_amx("amx.float", 32,
             [] { asm volatile(".irp i,0,1,2,3; tdpbf16ps %tmm5, %tmm4, %tmm\\i; .endr"); });
  report_amx("amx.int8", 64,
             [] { asm volatile(".irp i,0,1,2,3; tdpbssd %tmm5, %tmm4, %tmm\\i; .endr"); });
#endif
#ifdef __AVX512BF16__
  report<__m512>("avx512bf16.float", 2, [](__m512 sum, __m512 x) {
    return _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)x);
  });
#endif
}
