// The little that we need of onnxruntime's C interface, whose wheels carry no header.
// Its table of functions only ever grows, so a function keeps its place in every later release.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ort {

// The first with a thread pool for custom ops: onnxruntime 1.17.
constexpr uint32_t kApiVersion = 17;
enum ErrorCode { kFail = 1, kInvalidArgument = 2 };

struct Status;
struct SessionOptions;
struct Domain;
struct KernelInfo;
struct Context;
struct Value;
struct TensorInfo;
struct Api;

struct ApiBase {
  const Api* (*get_api)(uint32_t version);
  const char* (*version_string)();
};

struct CustomOp {
  uint32_t version;
  void* create_without_status;
  const char* (*name)(const CustomOp*);
  const char* (*provider)(const CustomOp*);
  int (*input_type)(const CustomOp*, size_t index);
  size_t (*input_count)(const CustomOp*);
  int (*output_type)(const CustomOp*, size_t index);
  size_t (*output_count)(const CustomOp*);
  void* compute_without_status;
  void (*destroy)(void* kernel);
  int (*input_characteristic)(const CustomOp*, size_t index);
  int (*output_characteristic)(const CustomOp*, size_t index);
  int (*input_memory)(const CustomOp*, size_t index);
  int (*variadic[4])(const CustomOp*);
  Status* (*create)(const CustomOp*, const Api*, const KernelInfo*, void** kernel);
  Status* (*compute)(void* kernel, Context*);
  void* infer_shapes;
  int (*first_version)(const CustomOp*);
  int (*last_version)(const CustomOp*);
  void* of_later_versions[4];
};

inline const Api* api;

template <int kPlace, class Signature>
struct Function;

template <int kPlace, class Result, class... Arguments>
struct Function<kPlace, Result(Arguments...)> {
  Result operator()(Arguments... arguments) const {
    return reinterpret_cast<Result (*const*)(Arguments...)>(api)[kPlace](arguments...);
  }
};

constexpr Function<0, Status*(ErrorCode, const char*)> create_status;
constexpr Function<26, Status*(const char*, Domain**)> create_domain;
constexpr Function<27, Status*(Domain*, const CustomOp*)> add_to_domain;
constexpr Function<28, Status*(SessionOptions*, Domain*)> add_domain;
constexpr Function<51, Status*(const Value*, void**)> tensor_data;
constexpr Function<60, Status*(const TensorInfo*, int*)> element_type;
constexpr Function<61, Status*(const TensorInfo*, size_t*)> rank;
constexpr Function<62, Status*(const TensorInfo*, int64_t*, size_t)> dimensions;
constexpr Function<65, Status*(const Value*, TensorInfo**)> tensor_info;
constexpr Function<87, Status*(const KernelInfo*, const char*, char*, size_t*)> string_attribute;
constexpr Function<88, Status*(const Context*, size_t*)> input_count;
constexpr Function<89, Status*(const Context*, size_t*)> output_count;
constexpr Function<90, Status*(const Context*, size_t, const Value**)> input;
constexpr Function<91, Status*(Context*, size_t, const int64_t*, size_t, Value**)> output;
constexpr Function<93, void(Status*)> release_status;
constexpr Function<99, void(TensorInfo*)> release_tensor_info;
constexpr Function<101, void(Domain*)> release_domain;
constexpr Function<130, Status*(SessionOptions*, const char*, const char*)> add_entry;
constexpr Function<237, Status*(const SessionOptions*, const char*, int*)> has_entry;
constexpr Function<238, Status*(const SessionOptions*, const char*, char*, size_t*)> get_entry;
constexpr Function<274, Status*(const Context*, void (*)(void*, size_t), size_t, size_t, void*)>
    parallel_for;

}  // namespace ort
