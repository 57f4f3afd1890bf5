// Compiled once for each instruction set that has integer products. FASTRNN_EXACT names the table
// that it adds to.
#include "cpu/gemm/integer_sums_kernel.h"

namespace fastrnn::cpu {
namespace {

template <class Format>
constexpr IntegerKernels kernels_of() {
  return {Format::kPerElement, pack_integers<Format>, multiply_packed<Format>};
}

#ifdef __AVX2__
// Rounding an operand that is not yet packed only pays if this many rows or columns share it.
constexpr Index kMinSharing = 96;

void multiply_int16(const Product<float>& job) {
  const auto exact = FASTRNN_EXACT.float32.multiply;
  if (smaller(job.rows, job.columns) < kMinSharing || job.depth < kMinIntegerDepth) {
    return exact(job);
  }
  if (job.transposed) return sum_over_positions<Int16>(job, exact);
  job.b.layout == FloatMatrix::kStrips ? exact(job) : multiply_unpacked<Int16>(job, exact);
}
#endif

constexpr IntegerTable make_table() {
  IntegerTable table{.int8 = kernels_of<Int8>()};
#ifdef __AVX2__
  table.int16 = kernels_of<Int16>();
  table.int16.balance = balance;
  table.multiply_int16 = multiply_int16;
#endif
  return table;
}

}  // namespace

extern constexpr IntegerTable FASTRNN_TABLE = make_table();

}  // namespace fastrnn::cpu
