// Stores and reads rows of the weights of bytes.h.
#include <cmath>

#include "bytes.h"

namespace OCTAVO_ISA {
namespace {

// That of a row's largest scale; the others are off by up to 2^-15 of it. MXFP4's stay exact.
constexpr int kLargestMultiplier = 1 << 14;

template <class C>
struct Words {
  static constexpr bool kTable = C::kEncoding == Encoding::kE2M1;
  static constexpr int kEach = 32 / C::kBits, kMask = (1 << C::kBits) - 1;
  static constexpr int kBias = kTable ? 0 : code_offset(C::kEncoding);  // of a stored code
  static constexpr float kGain = kTable ? 2 : 1;                        // of `value`

  static constexpr int shift(int depth) { return depth % 4 * 8 + depth % kEach / 4 * 4; }
  static int value(int code) { return kTable ? kE2M1Table[code & 15] / 8 : int8_t(code); }
};

}  // namespace

void fill_bytes(const Matrix& w, Place place, QuantizedRows row) {
  const int size = w.run * kSide, runs = w.depth() / w.run, column = place.column;
  visit_codes(w, [&]<class C>(C) {
    using W = Words<C>;
    auto zero = [&](int run) { return row.zeros ? row.zeros[run] : 0; };
    // A large scale on a run of zeros would cost the others their precision.
    auto scale = [&](int run) {
      const int8_t* codes = row.codes + run * size;
      auto is_zero = [&](int code) { return W::value(code) == zero(run); };
      return row.scales[run] * !std::all_of(codes, codes + size, is_zero);
    };
    float largest = 0;
    for (int run = 0; run < runs; ++run) {
      const float own = std::abs(scale(run));
      if (own > largest || own != own) largest = own;
    }
    store(panel_units(w, place.panel) + column * 4, largest / kLargestMultiplier / W::kGain);
    char* to = place.panel;
    for (int run = 0; run < runs; ++run, to += w.run * C::kPairBytes) {
      const float share = scale(run) / largest;
      store(to + column * 2, int16_t(share == share ? std::rint(share * kLargestMultiplier) : 0));
      if (row.zeros) store(to + (kPanel + column) * 2, int16_t(zero(run)));
      to += w.header_bytes();
      const int8_t* codes = row.codes + run * size;
      for (int i = 0; i < size; i += W::kEach) {
        uint32_t word = 0;
        UNROLLED (int j = 0; j < W::kEach; ++j)
          word |= uint32_t((codes[i + j] + W::kBias) & W::kMask) << W::shift(j);
        store(to + C::words_at(i) + column * 4, word);
      }
    }
  });
}

void add_byte_row(const Matrix& w, Place place, float* to) {
  const int size = w.run * kSide, column = place.column;
  visit_codes(w, [&]<class C>(C) {
    using W = Words<C>;
    const float unit = load<float>(panel_units(w, place.panel) + column * 4);
    const char* from = place.panel;
    for (int start = 0; start < w.width; start += size, from += w.run * C::kPairBytes) {
      const float scale = load<int16_t>(from + column * 2) * unit;
      const int zero = w.zero_points ? load<int16_t>(from + (kPanel + column) * 2) : 0;
      from += w.header_bytes();
      for (int i = 0; i < std::min(size, w.width - start); ++i) {
        const uint32_t word = load<uint32_t>(from + C::words_at(i) + column * 4);
        const int input = w.order ? w.order[start + i] : start + i;
        if (input < 0) continue;
        to[input] += (W::value(int(word >> W::shift(i) & W::kMask) - W::kBias) - zero) * scale;
      }
    }
  });
}

}  // namespace OCTAVO_ISA
