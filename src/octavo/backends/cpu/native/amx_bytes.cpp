// The matmuls of bytes.h on AMX. It sums one group at a time, and the vector units scale those
// sums behind it.
#ifdef __AMX_BF16__

#include "amx.h"
#include "bytes.h"

namespace OCTAVO_ISA {
namespace {

// One group for half of a panel. A slice is these as [half][group].
struct Unpacked {
  Bits codes[kByteGroup / 4];  // without their offset
  RunScales scales;
};
static_assert(sizeof(Unpacked) <= kByteGroup * kSide * 2, "a slice must fit kSliceBytes");

const Vec kStart = Vec{} + kRounder;

// Groups alternate between two sets of tiles, since tiles are not renamed.
template <int Set>
INLINE void start_group(const ByteGroup* x, const Unpacked* w) {
  load_tile<Set>(&kStart, 0);
  load_tile<4 + Set>(x->codes, kByteGroup);
  load_tile<6 + Set>(w->codes, kLine);
  multiply_byte_tiles<Set, 4 + Set, 6 + Set>();
}

// Each group fetches `ahead.bytes` of two streams.
template <bool Zeros>
NOINLINE void multiply_half(const ByteGroup* x, const Unpacked* w, int groups, bool resume,
                            float* out, Ahead ahead) {
  Bits done[2][kRows];
  Vec sums[kRows];
  auto scale = [&](int group, const Bits* own) __attribute__((always_inline)) {
    const RunScales scales = w[group].scales;
    UNROLLED (int r = 0; r < kRows; ++r) sums[r] = scales.add<Zeros>(own[r], x[group], r, sums[r]);
    for (int at = 0; at < ahead.bytes; at += kLine) {
      __builtin_prefetch(ahead.start + at, 0, 2);
      __builtin_prefetch(ahead.start + ahead.pitch + at, 0, 2);
    }
    ahead.start += ahead.bytes;
  };
  start_group<0>(x, w);
  if (groups > 1) start_group<1>(x + 1, w + 1);
  UNROLLED (int r = 0; r < kRows; ++r) sums[r] = resume ? load(out + r * kPanel) : Vec{};
  store_tile<0>(done[0], kLine);
  for (; groups > 1; groups -= 2, x += 2, w += 2) {
    if (groups > 2) start_group<0>(x + 2, w + 2);
    store_tile<1>(done[1], kLine);
    scale(0, done[0]);
    if (groups > 3) start_group<1>(x + 3, w + 3);
    store_tile<0>(done[0], kLine);
    scale(1, done[1]);
  }
  if (groups) scale(0, done[0]);
  UNROLLED (int r = 0; r < kRows; ++r) store(out + r * kPanel, sums[r]);
}

template <bool Zeros>
void multiply_on_amx(const Slice& slice) {
  const int groups = slice.depth / 2, each = ceil_div(slice.ahead.bytes, groups);
  const auto* x = reinterpret_cast<const ByteGroup*>(slice.operand);
  const auto* w = reinterpret_cast<const Unpacked*>(slice.weights);
  for (int half = 0; half < 2; ++half)
    multiply_half<Zeros>(
        x, w + half * groups, groups, slice.resume, slice.sums + half * kSide,
        {slice.ahead.start + half * 2 * slice.ahead.pitch, each, slice.ahead.pitch});
}

}  // namespace

Kernel amx_byte_kernel(const Matrix& w) {
  return {w.zero_points ? multiply_on_amx<true> : multiply_on_amx<false>, true};
}

void unpack_bytes(const Matrix& w, const char* slice, int depth, char* to) {
  typedef uint8_t Bytes __attribute__((vector_size(sizeof(Bits))));
  const int groups = depth / 2, run = w.run / 2, header_bytes = w.header_bytes();
  visit_codes(w, [=]<class C>(C) {
    const char *from = slice, *header = nullptr;
    for (int group = 0; group < groups; ++group, from += 2 * C::kPairBytes) {
      if ((group & (run - 1)) == 0) header = from, from += header_bytes;
      UNROLLED (int half = 0; half < 2; ++half) {
        Unpacked& out = reinterpret_cast<Unpacked*>(to)[half * groups + group];
        out.scales = RunScales::read<C::kZeros>(header + half * kSide * 2);
        UNROLLED (int step = 0; step < kByteGroup / 4; ++step) {
          const Bytes codes = Bytes(read_bytes<C>(from + half * kLine, step));
          out.codes[step] = Bits(codes - uint8_t(code_offset(C::kEncoding)));
        }
      }
    }
  });
}

}  // namespace OCTAVO_ISA

#endif
