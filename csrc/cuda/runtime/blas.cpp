#include "cuda/runtime/blas.h"

#include <map>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "cuda/runtime/cublas.h"
#include "cuda/runtime/plan.h"
#include "platform/process.h"

namespace fastrnn::cuda {
namespace {

struct Library {
  cublas::cublasCreate_v2* create;
  cublas::cublasSetMathMode* set_mode;
  cublas::cublasSetStream_v2* set_stream;
  cublas::cublasSetWorkspace_v2* set_workspace;
  cublas::cublasGetStatusString* describe;
  cublas::cublasGemmEx* gemm;
} library;

std::mutex mutex;
// By device. A handle serves one call at a time, and creating one allocates device memory, so they
// are kept: after a first call, none is made under graph capture.
std::map<int, std::vector<void*>> idle_handles;

void check(int status, const char* action) {
  if (status == cublas::kSuccess) return;
  throw std::runtime_error(std::string("cuBLAS could not ") + action + ": " +
                           library.describe(status));
}

void* borrow_handle(int device) {
  const std::lock_guard lock(mutex);
  if (!library.create) throw std::runtime_error("cuBLAS is not loaded");
  void* handle = nullptr;
  if (auto& idle = idle_handles[device]; !idle.empty()) {
    handle = idle.back();
    idle.pop_back();
  } else {
    check(library.create(&handle), "start");
  }
  return handle;
}

int narrow(Index size) {
  if (size > INT32_MAX) throw std::length_error("a matrix has 2**31 rows or columns, or more");
  return int(size);
}

constexpr Index kVector = 8, kLongSide = 256;  // in elements
constexpr double kLargeProduct = 1 << 26;

Matrix from(Matrix matrix, Index row, Index column) {
  const Index skipped =
      matrix.is_transposed ? column * matrix.stride + row : row * matrix.stride + column;
  matrix.data = static_cast<const char*>(matrix.data) + skipped * size_of(matrix.dtype);
  return matrix;
}

int type_of(const Matrix& matrix) {
  if (is_half(matrix.dtype))
    return matrix.dtype == DType::kFloat16 ? cublas::kReal16 : cublas::kRealBf16;
  return matrix.dtype == DType::kFloat64 ? cublas::kReal64 : cublas::kReal32;
}

int compute_type(DType operands, Precision precision) {
  if (operands == DType::kFloat64) return cublas::kCompute64;
  if (is_half(operands) || precision == Precision::kHighest) return cublas::kCompute32;
  return precision == Precision::kTf32 ? cublas::kComputeTf32 : cublas::kComputeBf16;
}

}  // namespace

void load_blas(const std::string& path) {
  const std::lock_guard lock(mutex);
  if (library.create) return;
  const auto file = platform::Library::load(path);
  const auto find = [&](const char* name) {
    void* function = file.find<void>(name);
    if (!function) throw std::runtime_error(path + " has no " + name + ": cuBLAS is too old");
    return function;
  };
#define FASTRNN_FIND(name) reinterpret_cast<cublas::name*>(find(#name))
  library = {FASTRNN_FIND(cublasCreate_v2),       FASTRNN_FIND(cublasSetMathMode),
             FASTRNN_FIND(cublasSetStream_v2),    FASTRNN_FIND(cublasSetWorkspace_v2),
             FASTRNN_FIND(cublasGetStatusString), FASTRNN_FIND(cublasGemmEx)};
#undef FASTRNN_FIND
}

Blas::Blas(Call& call, Precision precision)
    : precision_(usable(precision, call.machine())),
      handle_(borrow_handle(call.device()), {call.device()}) {
  // With a workspace of its own, a call allocates nothing and repeats bit for bit on any stream.
  const Index bytes = call.machine().blas_workspace;
  void *handle = handle_.get(), *workspace = call.take<char>(bytes);
  check(library.set_mode(handle, cublas::kNoNarrowSums), "keep its sums in float32");
  check(library.set_stream(handle, call.stream()), "use the stream");  // this drops the workspace
  check(library.set_workspace(handle, workspace, bytes), "use its workspace");
}

void Blas::GiveBack::operator()(void* handle) const {
  const std::lock_guard lock(mutex);
  idle_handles[device].push_back(handle);
}

void Blas::multiply(Index m, Index n, Index k, Matrix a, Matrix b, Matrix c,
                    bool accumulate) const {
  if (m == 0 || n == 0) return;
  // Tensor cores run several times faster on whole vectors, so a few odd lines go by themselves.
  const bool is_large = double(m) * n * k >= kLargeProduct && a.dtype != DType::kFloat64;
  const auto whole = [&](Index size, bool lies_along_rows) {
    const bool splits = is_large && lies_along_rows && size > kLongSide && a.has_aligned_rows() &&
                        b.has_aligned_rows() && c.has_aligned_rows();
    return splits ? size / kVector * kVector : size;
  };
  if (const Index rows = whole(m, a.is_transposed); rows < m) {
    multiply(rows, n, k, a, b, c, accumulate);
    return multiply(m - rows, n, k, from(a, rows, 0), b, from(c, rows, 0), accumulate);
  }
  if (const Index columns = whole(n, true); columns < n) {
    multiply(m, columns, k, a, b, c, accumulate);
    return multiply(m, n - columns, k, a, from(b, 0, columns), from(c, 0, columns), accumulate);
  }
  if (const Index depth = whole(k, !is_half(c.dtype) && (!a.is_transposed || b.is_transposed));
      depth < k) {
    multiply(m, n, depth, a, b, c, accumulate);
    return multiply(m, n, k - depth, from(a, 0, depth), from(b, depth, 0), c, true);
  }
  static constexpr float kFloats[] = {0, 1};
  static constexpr double kDoubles[] = {0, 1};
  const auto scalar = [&](int value) -> const void* {
    if (c.dtype == DType::kFloat64) return kDoubles + value;
    return kFloats + value;
  };
  const auto op = [](Matrix x) { return x.is_transposed ? cublas::kTransposed : cublas::kAsIs; };
  // cuBLAS reads each row-major matrix as its transpose, so it is asked for cᵀ = bᵀ·aᵀ.
  check(library.gemm(handle_.get(), op(b), op(a), narrow(n), narrow(m), narrow(k), scalar(1),
                     b.data, type_of(b), narrow(b.stride), a.data, type_of(a), narrow(a.stride),
                     scalar(accumulate), const_cast<void*>(c.data), type_of(c), narrow(c.stride),
                     compute_type(a.dtype, precision_), cublas::kDefaultAlgorithm),
        "multiply");
}

}  // namespace fastrnn::cuda
