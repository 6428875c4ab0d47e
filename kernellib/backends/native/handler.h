// Binds a kernel to XLA's FFI. A handler gets XLA's thread pool and its buffers, picks a C++ type
// for the buffers' dtype, and returns a failure as an ffi::Error.
#pragma once

#include "kernellib/backends/native/runtime.h"
#include "xla/ffi/api/ffi.h"

namespace kernellib {

namespace ffi = xla::ffi;

using Input = ffi::AnyBuffer;
using Output = ffi::Result<ffi::AnyBuffer>;
using Indices = ffi::Buffer<ffi::S32>;

// Adds a handler to those that Python registers.
KL_SHARED bool AnnounceHandler(const char* name);

// Runs `body(threads)`. No exception may cross into XLA.
template <class Body>
ffi::Error WithThreads(ffi::ThreadPool& pool, Body body) {
  try {
    return body(
        Threads(pool.num_threads(), [&pool](auto task) { pool.Schedule(std::move(task)); }));
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "kernellib ran out of scratch memory");
  }
}

// Calls `body` with a value of the C++ type that holds this float dtype.
template <class Body>
ffi::Error WithFloatType(ffi::DataType dtype, Body body) {
  switch (dtype) {
    case ffi::F32:
      body(float{});
      break;
    case ffi::F64:
      body(double{});
      break;
    case ffi::BF16:
      body(BFloat16{});
      break;
    case ffi::F16:
      body(Float16{});
      break;
    default:
      return ffi::Error::InvalidArgument("kernellib expected a float dtype");
  }
  return ffi::Error::Success();
}

// Calls `body` with a value of the signed integer type that is as wide as this dtype.
template <class Body>
ffi::Error WithBitsType(ffi::DataType dtype, Body body) {
  switch (ffi::ByteWidth(dtype)) {
    case 1:
      body(int8_t{});
      break;
    case 2:
      body(int16_t{});
      break;
    case 4:
      body(int32_t{});
      break;
    case 8:
      body(int64_t{});
      break;
    default:
      return ffi::Error::InvalidArgument("kernellib expected elements of 1 to 8 bytes");
  }
  return ffi::Error::Success();
}

template <class T>
T* Data(const ffi::AnyBuffer& buffer) {
  return static_cast<T*>(buffer.untyped_data());
}

}  // namespace kernellib

// Exports `function` as the FFI target kernellib_<name>. The pool is its first parameter, and
// `parameters` binds the rest.
#define KL_HANDLER(name, function, parameters)                                       \
  extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* kernellib_##name( \
      XLA_FFI_CallFrame*);                                                           \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(kernellib_##name, function,                          \
                                ffi::Ffi::Bind().Ctx<ffi::ThreadPool>() parameters); \
  [[maybe_unused]] static const bool name##_announced = AnnounceHandler("kernellib_" #name)
