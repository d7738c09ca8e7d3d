// The matmuls of bytes.h on AMX. It sums one group at a time, and the vector units scale those
// sums two groups behind it.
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

template <bool Zeros>
NOINLINE void multiply_on_amx(const Slice& slice) {
  const int groups = slice.depth / 2;
  const auto* x = reinterpret_cast<const ByteGroup*>(slice.operand);
  const Vec start = splat(kRounder);
  Bits done[4][kRows];
  const int fetches = ceil_div(slice.ahead.bytes * kStreams, slice.depth * kLine) | 1;
  Streams streams(slice.ahead, slice.depth * fetches);
  for (int half = 0; half < 2; ++half) {
    const auto* w = reinterpret_cast<const Unpacked*>(slice.weights) + half * groups;
    float* out = slice.sums + half * kSide;
    Vec sums[kRows];
    UNROLLED (int r = 0; r < kRows; ++r) sums[r] = slice.resume ? load(out + r * kPanel) : Vec{};
    // Turns alternate between two sets of tiles, since tiles are not renamed.
    auto turn = [&]<int Set>(int group) __attribute__((always_inline)) {
      if (group < groups) {
        load_tile<Set>(&start, 0);
        load_tile<4 + Set>(x[group].codes, kByteGroup);
        load_tile<6 + Set>(w[group].codes, kLine);
        multiply_byte_tiles<Set, 4 + Set, 6 + Set>();
        for (int i = 0; i < fetches; ++i) streams.fetch();
      }
      if (group >= 1 && group <= groups) store_tile<1 - Set>(done[(group - 1) & 3], kLine);
      if (group < 2 || group >= groups + 2) return;
      const RunScales scales = w[group - 2].scales;
      const Bits* own = done[(group - 2) & 3];
      UNROLLED (int r = 0; r < kRows; ++r)
        sums[r] = scales.add<Zeros>(own[r], x[group - 2], r, sums[r]);
    };
    for (int group = 0; group < groups + 2; group += 2)
      turn.template operator()<0>(group), turn.template operator()<1>(group + 1);
    UNROLLED (int r = 0; r < kRows; ++r) store(out + r * kPanel, sums[r]);
  }
}

}  // namespace

Kernel amx_byte_kernel(const Matrix& w) {
  return {w.zero_points ? multiply_on_amx<true> : multiply_on_amx<false>, true};
}

void unpack_for_amx(const Matrix& w, const char* slice, int depth, char* to) {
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
          const Bytes codes = Bytes(read_quads<C>(from + half * kLine, step));
          out.codes[step] = Bits(codes - uint8_t(code_offset(C::kEncoding)));
        }
      }
    }
  });
}

}  // namespace OCTAVO_ISA

#endif
