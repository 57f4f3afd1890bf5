// Row-major matrix products on a call's stream, through a cuBLAS that is loaded at run time.
#pragma once

#include <string>

#include "core/stack.h"
#include "cuda/runtime/call.h"

namespace fastrnn::cuda {

// Must come before the first product.
void load_blas(const std::string& path);

// Name the type in calls: in a template, nvcc 13.0 garbles some arguments that are only braces.
struct Matrix {
  const void* data;
  Index stride;
  DType dtype;
  bool is_transposed = false;

  Matrix transposed() const { return {data, stride, dtype, !is_transposed}; }
  bool has_aligned_rows() const {
    return (reinterpret_cast<std::uintptr_t>(data) | stride * size_of(dtype)) % 16 == 0;
  }
};

class Blas {
 public:
  // `precision` is for operands in float32.
  Blas(Call& call, Precision precision);

  // c[m,n] = a[m,k]·b[k,n], or c += that. k must not be zero. All have one type, except that halves
  // may give float32, in which they are summed.
  void multiply(Index m, Index n, Index k, Matrix a, Matrix b, Matrix c,
                bool accumulate = false) const;

 private:
  struct GiveBack {
    int device;
    void operator()(void* handle) const;
  };

  Precision precision_;
  std::unique_ptr<void, GiveBack> handle_;
};

}  // namespace fastrnn::cuda
