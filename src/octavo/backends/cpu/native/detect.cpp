// Finds the instruction sets. This is built for any processor: as the module `_detect`, and as a
// program that tells the build which kernels are the fastest here.
#include <cstdio>
#include <string>
#include <vector>
#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace {

#if defined(__x86_64__) && defined(__linux__) && !defined(OCTAVO_EMULATE_AVX512)
constexpr int kGetSupported = 0x1021, kRequestPermission = 0x1023, kTileData = 18;

bool has_amx() {
  constexpr unsigned kWanted = 1u << 22 | 1u << 24 | 1u << 25;  // bfloat16, tiles, int8
  unsigned other, features = 0;
  unsigned long states = 0;
  __get_cpuid_count(7, 0, &other, &other, &other, &features);
  syscall(SYS_arch_prctl, kGetSupported, &states);
  return (features & kWanted) == kWanted && states >> kTileData & 1;
}

// Linux gives a process the tiles only on request, and then wants larger signal stacks of it.
[[maybe_unused]] bool request_amx() {
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#else
[[maybe_unused]] bool has_amx() { return false; }
[[maybe_unused]] bool request_amx() { return true; }
#endif

// The instruction sets that this processor and its operating system run, the fastest first.
std::vector<std::string> supported() {
  std::vector<std::string> sets;
#if defined(OCTAVO_EMULATE_AVX512)
  sets = {"amx", "avx512bf16", "avx512vnni", "avx512"};
#elif defined(__x86_64__)
#define HAS(feature) __builtin_cpu_supports(feature)
  unsigned other, features = 0;  // older Clang has no name for F16C
  __get_cpuid(1, &other, &other, &features, &other);
  const bool avx2 = HAS("avx2") && HAS("fma") && features & bit_F16C;
  const bool avx512 =
      avx2 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl");
  const bool vnni = avx512 && HAS("avx512vnni");
  const bool bfloat16 = vnni && HAS("avx512bf16") && HAS("avx512vbmi");
  if (bfloat16 && has_amx()) sets.push_back("amx");
  if (bfloat16) sets.push_back("avx512bf16");
  if (vnni) sets.push_back("avx512vnni");
  if (avx512) sets.push_back("avx512");
  if (avx2) sets.push_back("avx2");
#elif defined(__aarch64__)
#ifdef __linux__
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.push_back("neondot");
#elif defined(__APPLE__)
  sets.push_back("neondot");
#endif
  sets.push_back("neon");
#endif
  sets.push_back("portable");
  return sets;
}

}  // namespace

#ifdef OCTAVO_MODULE
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

NB_MODULE(_detect, m) {
  m.def("supported", supported);
  m.def("request_amx", request_amx);
}
#else
int main() { std::printf("%s", supported()[0].c_str()); }
#endif
