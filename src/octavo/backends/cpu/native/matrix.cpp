#include "bytes.h"
#include "codes.h"
#include "fixed.h"

namespace OCTAVO_ISA {
namespace {

constexpr int kMostSliceValues = kSliceBytes / kPanel / 2;

// Calls f(slice, start, count) for each slice of a panel, with the columns that it covers.
template <class F>
INLINE void each_slice(const Matrix& w, char* slice, F&& f) {
  for (int from = 0, most = w.slice_depth(); from < w.depth(); from += most) {
    const int depth = std::min(most, w.depth() - from);
    f(slice, from * kSide, depth * kSide);
    slice += w.slice_bytes(depth);
  }
}

// The first weight of an output in a plain slice.
template <class S>
typename S::Code* first_code(char* slice, int column) {
  return reinterpret_cast<typename S::Code*>(slice + column / kSide * S::kStepBytes) +
         S::index(0, column % kSide);
}

// How far from there the weight of an input below 16 is.
template <class S>
constexpr int distance(int input) {
  constexpr int step = S::kStepBytes / S::kValueBytes;
  return S::index(input, 0) + S::index(input, 0) / step * step;
}

void fill_fixed(const Matrix& w, Place place, const char* row) {
  each_slice(w, place.panel, [&](char* slice, int start, int count) {
    alignas(kLine) uint16_t stored[kMostSliceValues];
    alignas(kLine) float x[kMostSliceValues];
    const int given = std::min(count, w.inputs - start);
    std::memcpy(stored, row + start * 2, given * 2);
    std::fill(stored + given, stored + count, 0);
    for (int i = 0; i < count; i += kLanes) store(x + i, from_bfloat16(load<Shorts>(stored + i)));
    const float unit = fixed_unit(x, count), inverse = unit > 0 ? 1 / unit : 0;
    for (int i = 0; i < count; i += kLanes) store(stored + i, to_fixed(load(x + i) * inverse));
    store(slice + place.column * 4, unit);
    for (int step = 0; step < count / 2; ++step)
      store(slice + ((1 + step) * kPanel + place.column) * 4, load<uint32_t>(stored + 2 * step));
  });
}

// The unit of a quantized slice's row in fixed point. Zeroes the scales of runs that are all
// zeros, since a large one there would cost the others their precision.
template <class C>
float quantized_unit(const Matrix& w, QuantizedRows row, int count, float* scales) {
  alignas(kLine) float x[kMostSliceValues];
  const int size = w.run * kSide;
  float least = 0;  // so that each multiplier fits
  for (int run = 0; run < count / size; ++run) {
    Vec most{};
    for (int i = run * size; i < (run + 1) * size; i += kLanes) {
      const auto* codes = reinterpret_cast<const char*>(row.codes);
      const Vec code = C::kFloat ? from_e4m3(codes + i / kSide * kSide, i % kSide / kLanes)
                                 : C::value(Bits(widen(load<Chars>(codes + i))) << (32 - C::kBits));
      const Vec value = (code - float(row.zeros ? row.zeros[run] : 0)) * scales[run];
      store(x + i, value), most = max(most, abs(value));
    }
    if (max_of(most) == 0) scales[run] = 0;
    if (!C::kFloat) least = std::max(least, std::abs(scales[run]) * (1 << (C::kBits - 1)) / 32700);
  }
  return std::max(fixed_unit(x, count), least);
}

template <class C>
void put_codes(const int8_t* codes, int count, char* to, int column) {
  if constexpr (C::kFloat) {
    for (int i = 0; i < count; ++i) to[i * kPanel + column] = char(codes[i]);
  } else {
    constexpr int each = 32 / C::kBits;
    for (int i = 0; i < count; i += each) {
      uint32_t word = 0;
      UNROLLED (int j = 0; j < each; ++j)
        word |= (uint32_t(codes[i + j]) & ((1 << C::kBits) - 1)) << C::shift(j);
      store(to + C::words_at(i) + column * 4, word);
    }
  }
}

template <class C>
void fill_quantized(const Matrix& w, Place place, QuantizedRows row) {
  const int size = w.run * kSide, column = place.column;
  each_slice(w, place.panel, [&](char* to, int, int count) {
    float scales[kMostSliceValues / kSide];
    for (int run = 0; run < count / size; ++run) scales[run] = row.scales[run] * w.format.factor();
    const float unit = w.fixed() ? quantized_unit<C>(w, row, count, scales) : 1;
    if (w.fixed()) store(to + column * 4, unit);
    to += w.units_bytes();
    for (int run = 0; run < count / size; ++run, row.codes += size, ++row.scales) {
      const float scale = !w.fixed() ? scales[run] : unit > 0 ? scales[run] / unit : 0;
      const int zero = row.zeros ? *row.zeros++ : 0;
      if (w.float_scales()) {
        store(to + column * 4, scale);
        if (row.zeros) store(to + kPanel * 4 + column * 2, int16_t(zero));
      } else {
        const float half = 1 << (C::kBits - 1), multiplier = std::rint(scale * half);
        store(to + column * 2, int16_t(multiplier));
        if (row.zeros)
          store(to + (kPanel + column) * 2, int16_t(std::lrint(zero * multiplier / half)));
      }
      to += w.header_bytes();
      put_codes<C>(row.codes, size, to, column);
      to += w.run * C::kPairBytes;
    }
  });
}

template <class C, class Reader, int Steps>
void unpack_runs(const Matrix& w, const char* from, int depth, char* to) {
  const int run = w.run, header_bytes = w.header_bytes();
  for (int done = 0; done < depth; done += run) {
    Reader readers[kPanel / kLanes];
    UNROLLED (int i = 0; i < kPanel; i += kLanes) readers[i / kLanes].start(from, i);
    from += header_bytes;
    for (int microtile = 0; microtile < run; ++microtile, from += C::kPairBytes) {
      UNROLLED (int step = 0; step < Steps; ++step, to += kPanel * 4) {
        UNROLLED (int i = 0; i < kPanel; i += kLanes)
          store(to + i * 4, readers[i / kLanes].read(from, step, i));
      }
    }
  }
}

// Reads a row of one slice. Vectors run across outputs, so most of each goes unused.
void read_row(const Matrix& w, const char* slice, int column, int count, float* out) {
  const float unit = w.fixed() ? load<float>(slice + column * 4) : 1;
  const char* from = slice + w.units_bytes();
  auto put_pair = [&](uint32_t pair) {
    *out++ = int16_t(pair) * unit;
    *out++ = int16_t(pair >> 16) * unit;
  };
  if (!w.run) {
    for (int step = 0; step < count / 2; ++step)
      put_pair(load<uint32_t>(from + (step * kPanel + column) * 4));
    return;
  }
  const int lane = column % kLanes, first = column - lane;
  visit_codes(w, [&]<class C>(C) {
    for (int done = 0; done < count; done += w.run * kSide) {
      typename C::Fixed fixed;
      typename C::Exact exact;
      w.fixed() ? fixed.start(from, first) : exact.start(from, first);
      from += w.header_bytes();
      for (int microtile = 0; microtile < w.run; ++microtile, from += C::kPairBytes) {
        for (int i = 0; w.fixed() && i < kSide / 2; ++i)
          put_pair(Bits(fixed.read(from, i, first))[lane]);
        for (int i = 0; !w.fixed() && i < kSide; ++i) *out++ = exact.read(from, i, first)[lane];
      }
    }
  });
}

}  // namespace

void Matrix::fill(Pool& pool, int first, int count, const char* rows) const {
  pool.run(count, 2 * kPanel, [&](int i) {
    const size_t bytes = size_t(inputs) * value_bits(format.encoding) / 8;
    const char* from = rows + i * bytes;
    if (table) return (void)std::memcpy(table_row(first + i), from, bytes);
    const Place place(*this, first + i);
    if (fixed()) return fill_fixed(*this, place, from);
    format.visit<Encoding::kFloat16>([&, size = inputs]<class S>(S) {
      auto* to = first_code<S>(place.panel, place.column);
      for (int k = 0; k < size; k += kSide, to += kSide * kPanel)
        UNROLLED (int j = 0; j < kSide; ++j)
          if (k + j < size)
            to[distance<S>(j)] = load<typename S::Code>(from + (k + j) * S::kValueBytes);
    });
  });
}

void Matrix::fill(Pool& pool, int first, int count, QuantizedRows rows) const {
  visit_codes(*this, [&]<class C>(C) {
    pool.run(count, 2 * kPanel, [&](int i) {
      const size_t runs = size_t(i) * depth() / run;
      const QuantizedRows row{rows.codes + size_t(i) * depth() * kSide, rows.scales + runs,
                              rows.zeros ? rows.zeros + runs : nullptr};
      (in_bytes() ? fill_bytes : fill_quantized<C>)(*this, Place(*this, first + i), row);
    });
  });
}

void Matrix::add_row(int row, float* to) const {
  if (table) {
    return format.visit<Encoding::kFloat16, false>([&, from = table_row(row)]<class S>(S) {
      for (int i = 0; i < inputs; i += kLanes) {
        Vec x[1];
        S::read(from + i * S::kValueBytes, 0, 0, x);
        store(to + i, load(to + i) + x[0]);
      }
    });
  }
  const Place place(*this, row);
  if (in_bytes()) return add_byte_row(*this, place, to);
  if (fixed() || run) {
    return each_slice(*this, place.panel, [&](const char* slice, int start, int count) {
      float x[kMostSliceValues];
      read_row(*this, slice, place.column, count, x);
      for (int i = start; i < std::min(start + count, width); ++i)
        if (!order || order[i] >= 0) to[order ? order[i] : i] += x[i - start];
    });
  }
  format.visit<Encoding::kFloat16>([&]<class S>(S) {
    const auto* from = first_code<S>(place.panel, place.column);
    for (int k = 0; k < inputs; k += kSide, from += kSide * kPanel) {
      typename S::Code codes[kSide];
      UNROLLED (int j = 0; j < kSide; ++j) codes[j] = from[distance<S>(j)];
      for (int part = 0; part < kParts; ++part, to += kLanes) {
        Vec x[1];
        MicroTile<S::kEncoding, false>::read(reinterpret_cast<const char*>(codes), 0, part, x);
        store(to, load(to) + x[0]);
      }
    }
  });
}

void unpack(const Matrix& w, const char* slice, int depth, char* to) {
  if (w.in_bytes()) return unpack_bytes(w, slice, depth, to);
  const int units = w.units_bytes();
  std::memcpy(to, slice, units);
  visit_codes(w, [&]<class C>(C) {
    (w.fixed() ? unpack_runs<C, typename C::Fixed, kSide / 2>
               : unpack_runs<C, typename C::Exact, kSide>)(w, slice + units, depth, to + units);
  });
}

}  // namespace OCTAVO_ISA
