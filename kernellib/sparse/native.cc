// The handlers of the sparse ops: conversion from and to dense arrays (native_convert.h), and the
// product with a dense matrix (native_product.h).
//
// A sparse array has `nse` entries, whose values are `data`. In coordinate form (COO), `indices`
// lies as [entry][axis]. In compressed form (CSR) it holds only columns, and row i has the entries
// from indptr[i] up to indptr[i + 1]. An entry whose index is out of range is padding, and adds
// nothing.

#include "kernellib/backends/native/handler.h"

namespace kernellib {

using Shape = ffi::Span<const int64_t>;

// One unsigned comparison refuses negative indices too.
KL_INLINE bool Within(int32_t index, int64_t extent) { return uint32_t(index) < uint64_t(extent); }

// A negative index counts from the end. One that is still negative then is padding.
KL_INLINE int32_t Wrapped(int32_t index, int64_t extent) {
  return index < 0 ? index + extent : index;
}

// out[rows, n] = sparse[rows, columns] @ dense[columns, n]. Without `indptr`, the indices are
// (row, column) pairs; with it, columns.
template <class T>
struct SparseProduct {
  const T *data, *dense;
  const int32_t *indices, *indptr;
  T* out;
  int64_t nse, rows, columns, n;
};

}  // namespace kernellib

#define KL_KERNELS "kernellib/sparse/native_kernels.h"
#include "kernellib/backends/native/for_each_isa.h"

namespace kernellib {
namespace {

ffi::Error FromDense(ffi::ThreadPool pool, Input x, bool is_float, Output data, Output indices,
                     Output count) {
  return WithThreads(pool, [&](const Threads& threads) {
    return WithBitsType(x.element_type(), [&](auto bits) {
      using I = decltype(bits);
      // A float's sign bit does not make it nonzero.
      const I mask = is_float ? std::numeric_limits<I>::max() : I(-1);
      const int64_t found =
          KL_DISPATCH(FromDense(threads, Data<I>(x), mask, x.dimensions(), data->element_count(),
                                Data<I>(*data), Data<int32_t>(*indices)));
      *Data<int32_t>(*count) = std::min<int64_t>(found, std::numeric_limits<int32_t>::max());
    });
  });
}

ffi::Error RequireRoom(ffi::ThreadPool, Indices count, int32_t nse, ffi::Result<Indices> room) {
  if (const int32_t needed = *count.typed_data(); needed > nse) {
    return ffi::Error::InvalidArgument("nse=" + std::to_string(nse) + " is too small: x has " +
                                       std::to_string(needed) + " nonzero elements");
  }
  *room->typed_data() = nse;
  return ffi::Error::Success();
}

// An entry's row is one less than the rows that start at or before it, whatever `indptr` holds.
ffi::Error Coordinates(ffi::ThreadPool, Indices columns, Indices indptr, Output out) {
  const int64_t nse = columns.element_count();
  uint32_t* pairs = Data<uint32_t>(*out);
  std::memset(pairs, 0, out->size_bytes());
  const int32_t* starts = indptr.typed_data();
  for (size_t row = 0, rows = indptr.element_count(); row < rows; ++row) {
    const int64_t start = std::max(starts[row], 0);
    if (start < nse) ++pairs[2 * start];
  }
  const int32_t* column = columns.typed_data();
  uint32_t row = -1;
  for (int64_t entry = 0; entry < nse; ++entry) {
    row += pairs[2 * entry];
    pairs[2 * entry] = std::min<uint32_t>(row, INT32_MAX);  // Before the first row: padding.
    pairs[2 * entry + 1] = column[entry];
  }
  return ffi::Error::Success();
}

ffi::Error ToDense(ffi::ThreadPool pool, Input data, Indices indices, bool is_float, Output out) {
  return WithThreads(pool, [&](const Threads& threads) {
    PrepareOutput(out->untyped_data(), out->size_bytes());
    const auto convert = [&](auto element) {
      using T = decltype(element);
      KL_DISPATCH(ToDense(threads, Data<T>(data), indices.typed_data(), data.element_count(),
                          out->dimensions(), Data<T>(*out)));
    };
    if (is_float) return WithFloatType(data.element_type(), convert);
    // Unsigned sums wrap, as XLA's signed ones do.
    return WithBitsType(data.element_type(),
                        [&](auto bits) { convert(std::make_unsigned_t<decltype(bits)>{}); });
  });
}

ffi::Error Multiply(ffi::ThreadPool& pool, const Input& data, const Input& dense,
                    const int32_t* indices, const int32_t* indptr, const Input& out) {
  return WithThreads(pool, [&](const Threads& threads) {
    PrepareOutput(out.untyped_data(), out.size_bytes());
    const auto multiply = [&](auto element) {
      using T = decltype(element);
      const SparseProduct<T> product{Data<T>(data),
                                     Data<T>(dense),
                                     indices,
                                     indptr,
                                     Data<T>(out),
                                     data.dimensions()[0],
                                     out.dimensions()[0],
                                     dense.dimensions()[0],
                                     dense.dimensions()[1]};
      KL_DISPATCH(Multiply(threads, product));
      return ffi::Error::Success();
    };
    switch (data.element_type()) {
      case ffi::F32:
        return multiply(float{});
      case ffi::F64:
        return multiply(double{});
      case ffi::S32:
        return multiply(uint32_t{});
      case ffi::S64:
        return multiply(uint64_t{});
      default:
        return ffi::Error::InvalidArgument("kernellib expected 32-bit or 64-bit numbers");
    }
  });
}

ffi::Error CooMatmul(ffi::ThreadPool pool, Input data, Input dense, Indices indices, Output out) {
  return Multiply(pool, data, dense, indices.typed_data(), nullptr, *out);
}

ffi::Error CsrMatmul(ffi::ThreadPool pool, Input data, Input dense, Indices columns, Indices indptr,
                     Output out) {
  return Multiply(pool, data, dense, columns.typed_data(), indptr.typed_data(), *out);
}

}  // namespace

KL_HANDLER(fromdense, FromDense,
           .Arg<Input>().Attr<bool>("is_float").Ret<Input>().Ret<Input>().Ret<Input>());
KL_HANDLER(require_room, RequireRoom, .Arg<Indices>().Attr<int32_t>("nse").Ret<Indices>());
KL_HANDLER(coordinates, Coordinates, .Arg<Indices>().Arg<Indices>().Ret<Input>());
KL_HANDLER(todense, ToDense, .Arg<Input>().Arg<Indices>().Attr<bool>("is_float").Ret<Input>());
KL_HANDLER(coo_matmul, CooMatmul, .Arg<Input>().Arg<Input>().Arg<Indices>().Ret<Input>());
KL_HANDLER(csr_matmul, CsrMatmul,
           .Arg<Input>().Arg<Input>().Arg<Indices>().Arg<Indices>().Ret<Input>());

}  // namespace kernellib
