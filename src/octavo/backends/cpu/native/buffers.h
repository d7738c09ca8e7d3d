// Python's views of its buffers, as rows, matrices and caches. A view keeps its array alive.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bytes.h"
#include "program.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace OCTAVO_ISA {
namespace {

using Memory = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Floats = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Order = nb::ndarray<const int, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
template <class T>
using Dense = nb::ndarray<T, nb::c_contig, nb::device::cpu>;
using Bytes = nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

char* claim(const Memory& memory, std::initializer_list<int> sizes,
            const std::function<size_t()>& bytes) {
  require(std::min(sizes) > 0 && std::max(sizes) <= 1 << 30, "a size is out of range");
  require(memory.size() >= bytes(), "a buffer is too small");
  require(reinterpret_cast<uintptr_t>(memory.data()) % 4 == 0, "a buffer is not aligned");
  return reinterpret_cast<char*>(memory.data());
}

bool pairs(Encoding dtype) { return kHasPairs && dtype == Encoding::kBfloat16; }

// What activations are kept in.
Encoding input_type(Encoding dtype) { return pairs(dtype) ? dtype : Encoding::kFloat32; }

template <class Array>
std::span<const typename Array::Scalar> view(const std::optional<Array>& x) {
  if (!x) return {};
  return {x->data(), x->size()};
}

Matrix plain_matrix(Encoding dtype, int outputs, int inputs, bool gated) {
  require(dtype <= Encoding::kFloat16, "no matrix has this type");
  const bool fixed = kPrefersFixed && dtype == Encoding::kBfloat16;
  const Encoding compute = fixed ? Encoding::kInt16 : input_type(dtype);
  return {nullptr, {dtype, pairs(dtype)}, outputs, inputs, gated, compute, fixed, inputs};
}

Encoding quantized_compute(Encoding dtype, Encoding codes, int run) {
  if (dtype == Encoding::kFloat32) return dtype;
  return multiplies_bytes(codes) && run % 2 == 0 ? Encoding::kInt8 : Encoding::kInt16;
}

Matrix quantized_matrix(Encoding dtype, int outputs, int inputs, bool gated, Encoding codes,
                        int run, bool zero_points, std::span<const int> order) {
  require(codes == Encoding::kInt4 || codes == Encoding::kInt8 ||
              ((codes == Encoding::kE4M3 || codes == Encoding::kE2M1) && !zero_points),
          "no matrix has this type");
  require(order.size() <= 1 << 30 && std::ranges::all_of(order, [=](int i) { return i < inputs; }),
          "an order is out of range");
  const int width = order.empty() ? inputs : int(order.size());
  const Encoding compute = quantized_compute(dtype, codes, run);
  const bool staged = compute != input_type(dtype) || !order.empty();
  Matrix matrix{nullptr, {codes, false}, outputs, inputs, gated, compute, staged, width, run};
  matrix.zero_points = zero_points, matrix.order = order.empty() ? nullptr : order.data();
  require(run > 0 && 8 % run == 0 && width <= 1 << 30 && matrix.depth() % run == 0,
          "runs do not divide the matrix");
  return matrix;
}

void place(Matrix* self, Matrix matrix, const Memory& memory) {
  require(!matrix.gated || matrix.outputs % 2 == 0, "no matrix has this shape");
  matrix.data = claim(memory, {matrix.outputs, matrix.inputs}, [&] { return matrix.bytes(); });
  new (self) Matrix(matrix);
}

// Says what a slot's memory holds: A, and then B.
void load_slot(Site& site, int slot, int sections, int rank, std::vector<int8_t> section_of) {
  require(within(slot, int(site.slots.size())), "an adapter has no slot");
  site.slots[slot] = {};
  if (!sections) return;
  require(within(sections, INT8_MAX) && within(rank - 1, 1 << 20) && rank % 2 == 0 &&
              section_of.size() == 2 * size_t(site.panels) &&
              std::ranges::all_of(section_of, [=](int each) { return each < sections; }),
          "an adapter's shapes do not match");
  Adapter f{site.data + slot * site.slot_bytes, nullptr, sections, rank, std::move(section_of)};
  const size_t a_bytes = f.leaves() * site.a_leaf_bytes();
  require(a_bytes + f.section_of.size() * site.leaf_bytes(rank) + kTileBytes <= site.slot_bytes,
          "an adapter does not fit its slot");
  f.b = f.a + a_bytes;
  site.slots[slot] = std::move(f);
}

void refine(Cache& cache, const Cache* fine) {
  auto form = [](const Cache& c) {
    auto side = [](const Side& s) {
      return std::tuple(s.size, s.rotated(), s.fixed, s.format.paired);
    };
    return std::tuple(c.block_size, c.heads, c.latent, side(c.k), side(c.v));
  };
  require(form(cache) == form(*fine), "a cache and its copy differ in shape");
  cache.fine = fine;
}

// The statistics are the means and then the balances.
void centre(Cache& cache, Floats statistics, std::optional<Rows> angles, bool interleaved) {
  const int padded = cache.k.microtiles * kSide, count = cache.heads * padded;
  const Rope rope{angles.value_or(Rows{}), interleaved};
  require(cache.k.rotated() && statistics.size() == 2 * size_t(count) &&
              rope.angles.width <= cache.k.size,
          "statistics do not match the keys");
  cache.centring = {statistics.data(), statistics.data() + count, padded, rope};
}

void bind_buffers(nb::module_& m) {
  const auto memory = "memory"_a.noconvert();
  const nb::keep_alive<1, 2> keep;
  nb::class_<Rows>(m, "Rows")
      .def(
          "__init__",
          [](Rows* self, Memory memory, int rows, int width) {
            char* data = claim(memory, {rows, width},
                               [&] { return size_t(rows) * round_up(width, kPanel) * 4; });
            new (self) Rows{reinterpret_cast<float*>(data), rows, width, round_up(width, kPanel)};
          },
          memory, "rows"_a, "width"_a, keep)
      .def_ro("width", &Rows::width);
  nb::class_<Operand>(m, "Operand")
      .def(
          "__init__",
          [](Operand* self, Memory memory, int rows, int width, Encoding dtype) {
            const bool integers = dtype == Encoding::kInt16 || dtype == Encoding::kInt8;
            char* data = claim(memory, {rows, width}, [&] { return Operand::room(rows, width); });
            new (self) Operand{data, rows, width, integers ? dtype : input_type(dtype)};
          },
          memory, "rows"_a, "width"_a, "dtype"_a, keep)
      .def_ro("width", &Operand::width)
      .def_prop_ro("paired", &Operand::paired)
      .def_prop_ro("chunk_bytes", &Operand::chunk_bytes);
  nb::class_<Matrix>(m, "Matrix")
      .def(
          "__init__",
          [](Matrix* self, Memory memory, Encoding dtype, int outputs, int inputs, bool gated) {
            place(self, plain_matrix(dtype, outputs, inputs, gated), memory);
          },
          memory, "dtype"_a, "outputs"_a, "inputs"_a, "gated"_a, keep)
      .def(
          "__init__",
          [](Matrix* self, Memory memory, Encoding dtype, int outputs, int inputs, bool gated,
             Encoding codes, int run, bool zero_points, std::optional<Order> order) {
            place(self,
                  quantized_matrix(dtype, outputs, inputs, gated, codes, run, zero_points,
                                   view(order)),
                  memory);
          },
          memory, "dtype"_a, "outputs"_a, "inputs"_a, "gated"_a, "codes"_a, "run"_a,
          "zero_points"_a, "order"_a.noconvert().none(), keep, nb::keep_alive<1, 10>())
      .def_static(
          "table",
          [](Memory memory, Encoding dtype, int rows, int width) {
            Matrix table = plain_matrix(dtype, rows, width, false);
            table.format.paired = false, table.compute = Encoding::kFloat32, table.table = true;
            place(&table, table, memory);
            return table;
          },
          memory, "dtype"_a, "rows"_a, "width"_a, nb::keep_alive<0, 1>())
      .def_prop_ro("results", &Matrix::results)
      .def_ro("width", &Matrix::width)
      .def_ro("compute", &Matrix::compute)
      // The type of the operand that `stage` must make for it, if any.
      .def_prop_ro("staged", [](const Matrix& w) {
        return w.staged ? std::optional(w.compute) : std::nullopt;
      });
  nb::class_<Cache>(m, "Cache")
      .def(
          "__init__",
          [](Cache* self, Memory memory, Encoding dtype, Encoding k, Encoding v, int block_size,
             int heads, int head_size, Floats scales, int table, size_t stride, int rope_size) {
            auto cached = [](Encoding e) { return e != Encoding::kInt16 && e != Encoding::kE2M1; };
            require(block_size % kSide == 0 && head_size <= kMaxHeadSize &&
                        within(rope_size, kMaxHeadSize + 1) && cached(k) && cached(v),
                    "no cache has this shape");
            require(scales.size() == 2 * size_t(heads), "a cache needs two scales a head");
            Cache cache(dtype, k, v, block_size, heads, head_size, rope_size);
            cache.data =
                claim(memory, {block_size, heads, head_size}, [&] { return cache.block_bytes(); });
            require(table >= 0 && stride % 4 == 0 && (!stride || stride >= cache.block_bytes()),
                    "no cache has this shape");
            const size_t rest = memory.size() - cache.block_bytes();
            cache.blocks =
                int(std::min<size_t>(1 + rest / std::max(stride, cache.block_bytes()), INT32_MAX));
            cache.table = table, cache.stride = stride;
            cache.k.statics = scales.data(), cache.v.statics = scales.data() + heads;
            new (self) Cache(cache);
          },
          memory, "dtype"_a, "k"_a, "v"_a, "block_size"_a, "heads"_a, "head_size"_a,
          "scales"_a.noconvert(), "table"_a = 0, "stride"_a = 0, "rope_size"_a = 0, keep,
          nb::keep_alive<1, 9>())
      .def("refine", refine, "fine"_a, keep)
      .def("centre", centre, "statistics"_a.noconvert(), "angles"_a.none(), "interleaved"_a, keep,
           nb::keep_alive<1, 3>())
      .def_ro("blocks", &Cache::blocks)
      .def_prop_ro("block_bytes", &Cache::block_bytes)
      .def_prop_ro("encodings", [](const Cache& c) {
        return std::pair(c.k.format.encoding, c.v.format.encoding);
      });
  nb::class_<Site>(m, "Site")
      .def(
          "__init__",
          [](Site* self, Memory memory, Encoding dtype, int slots, int inputs, int panels) {
            require(dtype <= Encoding::kFloat16, "no matrix has this type");
            char* data = claim(memory, {slots, inputs, panels}, [&] { return size_t(slots); });
            new (self) Site{data,   memory.size() / slots,      {dtype, pairs(dtype)}, inputs,
                            panels, std::vector<Adapter>(slots)};
          },
          memory, "dtype"_a, "slots"_a, "inputs"_a, "panels"_a, keep)
      .def("load", load_slot, "slot"_a, "sections"_a, "rank"_a, "section_of"_a)
      .def_prop_ro("paired", [](const Site& site) { return site.format.paired; });
  nb::class_<States>(m, "States")
      .def(
          "__init__",
          [](States* self, Memory memory, size_t bytes, size_t stride) {
            require(bytes && stride >= bytes && stride % 4 == 0, "no state has this shape");
            char* data = claim(memory, {1}, [&] { return bytes; });
            const size_t slots = std::min<size_t>(1 + (memory.size() - bytes) / stride, INT32_MAX);
            new (self) States{data, bytes, stride, int(slots)};
          },
          memory, "bytes"_a, "stride"_a, keep);
}

}  // namespace
}  // namespace OCTAVO_ISA
