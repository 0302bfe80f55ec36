// A library's table of ops. Each model compiles its own, so this includes nothing that is slow.
#pragma once

#include <initializer_list>

#include "onnxruntime_api.h"

namespace opgraft::nodes {

using List = std::initializer_list<int64_t>;
using Body = void (*)(int64_t, int64_t, void*);

struct Tensor {
  const char* name;
  int type, element_bytes;
  // A negative entry stands for the dynamic size number `~entry`.
  List shape;
  // Of a result: the operands that it is computed from.
  List sources;
};

struct Op {
  const char* name;
  const char* spec;
  size_t named_sizes;
  std::initializer_list<Tensor> operands, results;
  // These follow from the named ones and from single numbers, and are numbered after them.
  size_t summed_sizes;
  void (*add_sums)(int64_t* sizes, void* const* data);
  int (*run)(const int64_t* sizes, void* const* data);
};

inline int64_t larger_size(const void* int32, int64_t size) {
  return *static_cast<const int32_t*>(int32) > size ? *static_cast<const int32_t*>(int32) : size;
}

// `lacking` names an instruction set that the kernels use and this CPU does not have.
ort::Status* offer(std::initializer_list<Op> ops, const char* name, const char* lacking,
                   ort::SessionOptions* options, const ort::ApiBase* base);

template <int kSizes, int kScalars>
struct Launch {
  int32_t (*parallel_for)(int64_t, int64_t, int64_t, Body, void*);
  int64_t sizes[kSizes];
  double scalars[kScalars];
};

int32_t parallel_for(int64_t begin, int64_t end, int64_t grain, Body body, void* context);

}  // namespace opgraft::nodes
