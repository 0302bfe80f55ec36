// Offers a table of ops to onnxruntime, and holds each node's tensors to it, since kernels trust
// what they are handed. An op keeps no state, so any number of runs may share it.
// This is compiled once, for any CPU, and linked into each library.
#pragma once

#include <algorithm>
#include <cstring>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "onnxruntime_table.h"

namespace opgraft::nodes {

using Shape = std::vector<int64_t>;

struct Mismatch {
  std::string why;
};

struct Refused {
  ort::Status* status;
};

inline void check(ort::Status* status) {
  if (status) throw Refused{status};
}

// A kernel calls `parallel_for` on the thread that called it.
inline thread_local const ort::Context* running;

int32_t parallel_for(int64_t begin, int64_t end, int64_t grain, Body body, void* context) {
  struct Tasks {
    int64_t begin, size, count;
    Body body;
    void* context;
  } tasks{begin, end - begin, (end - begin) / std::max<int64_t>(grain, 1), body, context};
  if (tasks.count <= 1) return body(begin, end, context), 0;
  auto run_task = [](void* given, size_t index) {
    const Tasks& all = *static_cast<Tasks*>(given);
    auto bound = [&](int64_t i) {
      return all.begin + i * (all.size / all.count) + std::min(i, all.size % all.count);
    };
    all.body(bound(index), bound(index + 1), all.context);
  };
  ort::Status* status = ort::parallel_for(running, run_task, tasks.count, 0, &tasks);
  if (status) ort::release_status(status);
  return status != nullptr;
}

inline std::string text_of(const Shape& shape) {
  std::string text;
  for (int64_t size : shape)
    text += (text.empty() ? "" : ", ") +
            (size < 0 ? "d" + std::to_string(~size) : std::to_string(size));
  return "[" + text + "]";
}

inline int64_t elements_of(const Shape& shape, size_t first_axis = 0) {
  int64_t count = 1;
  for (size_t axis = first_axis; axis < shape.size(); ++axis) count *= shape[axis];
  return count;
}

// Copies `from` to `to`, and repeats it along the axes where it has one element.
inline void broadcast(const char* from, const Shape& small, char* to, const Shape& large,
                      int64_t bytes, size_t axis) {
  if (std::equal(small.begin() + axis, small.end(), large.begin() + axis)) {
    std::memcpy(to, from, elements_of(small, axis) * bytes);
    return;
  }
  const int64_t read = small[axis] == 1 ? 0 : elements_of(small, axis + 1) * bytes;
  const int64_t written = elements_of(large, axis + 1) * bytes;
  for (int64_t i = 0; i < large[axis]; ++i)
    broadcast(from + i * read, small, to + i * written, large, bytes, axis + 1);
}

class Call {
 public:
  Call(const Op& op, ort::Context* context)
      : op_(op), context_(context), sizes_(op.named_sizes + op.summed_sizes, 1) {}

  // Throws a `Mismatch`, or `Refused` where onnxruntime itself failed.
  void run() {
    size_t inputs, outputs;
    check(ort::input_count(context_, &inputs));
    check(ort::output_count(context_, &outputs));
    if (inputs != op_.operands.size() || outputs != op_.results.size())
      throw Mismatch{"it has the wrong number of inputs or outputs"};
    shapes_.reserve(inputs), data_.reserve(inputs + outputs);
    for (size_t index = 0; index < inputs; ++index) read(index);
    for (size_t index = 0; index < inputs; ++index)
      if (is_static(index)) check_shape(index);
    op_.add_sums(sizes_.data(), data_.data());
    for (size_t index = 0; index < inputs; ++index)
      if (!is_static(index)) check_shape(index);
    bool has_work = false;
    for (size_t index = 0; index < outputs; ++index) has_work |= allocate(index);
    if (!has_work) return;
    for (size_t index = 0; index < inputs; ++index) repeat(index);
    running = context_;
    if (const int status = op_.run(sizes_.data(), data_.data()))
      throw Mismatch{status == 1   ? "it ran out of memory"
                     : status == 2 ? "the thread pool failed"
                     : status == 4 ? "the sizes of its operands do not fit together"
                                   : "an index is out of range"};
  }

 private:
  void read(size_t index) {
    const Tensor& expected = op_.operands.begin()[index];
    const ort::Value* value;
    check(ort::input(context_, index, &value));
    if (!value) throw Mismatch{std::string(expected.name) + " is missing"};
    ort::TensorInfo* raw;
    check(ort::tensor_info(value, &raw));
    const std::unique_ptr<ort::TensorInfo, decltype(ort::release_tensor_info)> info(raw);
    int type;
    size_t rank;
    check(ort::element_type(raw, &type));
    check(ort::rank(raw, &rank));
    Shape& shape = shapes_.emplace_back(rank);
    check(ort::dimensions(raw, shape.data(), rank));
    check(ort::tensor_data(value, &data_.emplace_back()));
    if (type != expected.type) throw Mismatch{std::string(expected.name) + " has the wrong type"};

    for (size_t axis = 0; rank == expected.shape.size() && axis < rank; ++axis)
      if (const int64_t entry = expected.shape.begin()[axis]; is_named(entry))
        if (sizes_[~entry] == 1) sizes_[~entry] = shape[axis];
  }

  bool is_named(int64_t entry) const { return entry < 0 && size_t(~entry) < op_.named_sizes; }

  bool is_static(size_t index) const {
    const List shape = op_.operands.begin()[index].shape;
    return std::all_of(shape.begin(), shape.end(), [](int64_t entry) { return entry >= 0; });
  }

  void check_shape(size_t index) const {
    const Tensor& expected = op_.operands.begin()[index];
    const Shape& shape = shapes_[index];
    bool fits = shape.size() == expected.shape.size();
    for (size_t axis = 0; fits && axis < shape.size(); ++axis) {
      const int64_t entry = expected.shape.begin()[axis];
      fits = entry < 0 ? shape[axis] == 1 || shape[axis] == sizes_[~entry] : shape[axis] == entry;
    }
    if (!fits)
      throw Mismatch{std::string(expected.name) + " is " + text_of(shape) + ", and must be " +
                   text_of(known(expected.shape))};
  }

  // Returns whether the result has any element.
  bool allocate(size_t index) {
    const Tensor& result = op_.results.begin()[index];
    for (int64_t entry : result.shape)
      if (is_named(entry) && sizes_[~entry] != 1 && !reaches(result, entry))
        throw Mismatch{"its results would differ in a size that they must share"};
    const Shape shape = sized(result.shape);
    ort::Value* value;
    check(ort::output(context_, index, shape.data(), shape.size(), &value));
    if (!value) throw Mismatch{std::string(result.name) + " is missing"};
    check(ort::tensor_data(value, &data_.emplace_back()));
    return elements_of(shape) > 0;
  }

  // Whether one of the operands that `result` is computed from has that dynamic size in full.
  bool reaches(const Tensor& result, int64_t entry) const {
    for (size_t source : result.sources)
      for (size_t axis = 0; axis < shapes_[source].size(); ++axis)
        if (op_.operands.begin()[source].shape.begin()[axis] == entry && shapes_[source][axis] != 1)
          return true;
    return false;
  }

  // A dynamic size of 1 broadcasts, as it did in the nodes that this one stands for.
  void repeat(size_t index) {
    const Tensor& operand = op_.operands.begin()[index];
    const Shape full = sized(operand.shape);
    if (full == shapes_[index]) return;
    char* copy = copies_.emplace_back(elements_of(full) * operand.element_bytes).data();
    if (copy)
      broadcast(static_cast<const char*>(data_[index]), shapes_[index], copy, full,
                operand.element_bytes, 0);
    data_[index] = copy;
  }

  Shape sized(Shape shape) const {
    for (int64_t& entry : shape) entry = entry < 0 ? sizes_[~entry] : entry;
    return shape;
  }

  Shape known(Shape shape) const {
    for (int64_t& entry : shape) entry = entry < 0 && sizes_[~entry] != 1 ? sizes_[~entry] : entry;
    return shape;
  }

  const Op& op_;
  ort::Context* context_;
  Shape sizes_;
  std::vector<Shape> shapes_;
  std::vector<void*> data_;
  std::vector<std::vector<char>> copies_;
};

// No exception may cross into onnxruntime.
template <class Work>
ort::Status* guarded(const char* subject, Work work) {
  try {
    work();
    return nullptr;
  } catch (const Refused& refused) {
    return refused.status;
  } catch (const Mismatch& mismatch) {
    return ort::create_status(ort::kInvalidArgument,
                              (std::string("opgraft ") + subject + ": " + mismatch.why).c_str());
  } catch (const std::exception& error) {
    return ort::create_status(ort::kFail, error.what());
  }
}

inline void check_spec(const Op& op, const ort::KernelInfo* info) {
  size_t size = std::strlen(op.spec) + 1;
  std::string spec(size, '\0');
  ort::Status* status = ort::string_attribute(info, "spec", spec.data(), &size);
  if (status) ort::release_status(status);
  if (status || std::strcmp(spec.c_str(), op.spec))
    throw Mismatch{"its attribute `spec` is missing, or is not the one that its name stands for"};
}

struct Offered : ort::CustomOp {
  const Op* op;

  static const Op& of(const ort::CustomOp* self) { return *static_cast<const Offered*>(self)->op; }

  explicit Offered(const Op& offered) : ort::CustomOp{}, op(&offered) {
    using Self = const ort::CustomOp*;
    version = ort::kApiVersion;
    name = [](Self self) { return of(self).name; };
    provider = [](Self) { return "CPUExecutionProvider"; };
    input_type = [](Self self, size_t index) { return of(self).operands.begin()[index].type; };
    output_type = [](Self self, size_t index) { return of(self).results.begin()[index].type; };
    input_count = [](Self self) { return of(self).operands.size(); };
    output_count = [](Self self) { return of(self).results.size(); };
    // Each tensor is required, and in the provider's own memory.
    input_characteristic = output_characteristic = input_memory = [](Self, size_t) { return 0; };
    for (auto& property : variadic) property = [](Self) { return 0; };
    first_version = [](Self) { return 1; };
    last_version = [](Self) { return INT32_MAX; };
    create = [](Self self, const ort::Api*, const ort::KernelInfo* info, void** kernel) {
      *kernel = const_cast<Op*>(&of(self));
      return guarded(of(self).name, [&] { check_spec(of(self), info); });
    };
    compute = [](void* kernel, ort::Context* context) {
      const Op& op = *static_cast<const Op*>(kernel);
      return guarded(op.name, [&] { Call(op, context).run(); });
    };
    destroy = [](void*) {};
  }
};

inline bool has_entry(const ort::SessionOptions* options, const std::string& key) {
  int found;
  check(ort::has_entry(options, key.c_str(), &found));
  return found;
}

inline std::string address_of(const void* pointer) { return std::to_string(uintptr_t(pointer)); }

// onnxruntime refuses two domains of one name, and one set of options often serves several models.
// So the first of our libraries leaves the address of its domain in the options, for the others.
// A session's copy of its options has those entries and no domain, so each names its owner too.
inline ort::Domain* domain_of(ort::SessionOptions* options, const std::string& name) {
  const std::string owner = address_of(options) + " ";
  std::string key, latest;
  for (int copies = 0; has_entry(options, key = name + ".domain." + std::to_string(copies));
       ++copies) {
    char entry[64];
    size_t size = sizeof entry;
    check(ort::get_entry(options, key.c_str(), entry, &size));
    latest = entry;
  }
  if (latest.compare(0, owner.size(), owner) == 0)
    return reinterpret_cast<ort::Domain*>(std::stoull(latest.substr(owner.size())));
  // It must outlive every session, so it lives as long as the library.
  static std::list<std::unique_ptr<ort::Domain, decltype(ort::release_domain)>> domains;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  ort::Domain* domain;
  check(ort::create_domain(name.c_str(), &domain));
  domains.emplace_back(domain);
  check(ort::add_domain(options, domain));
  check(ort::add_entry(options, key.c_str(), (owner + address_of(domain)).c_str()));
  return domain;
}

ort::Status* offer(std::initializer_list<Op> ops, const char* name, const char* lacking,
                   ort::SessionOptions* options, const ort::ApiBase* base) {
  static const bool recent = base->get_api(ort::kApiVersion);
  [[maybe_unused]] static const auto* found = ort::api =
      base->get_api(recent ? ort::kApiVersion : 1);
  return guarded("library", [&] {
    if (!recent) throw Mismatch{"it needs onnxruntime 1.17 or later"};
    if (lacking)
      throw Mismatch{std::string("this CPU has no ") + lacking +
                     ". Build it again for this machine"};
    static const std::vector<Offered> offered(ops.begin(), ops.end());
    ort::Domain* domain = domain_of(options, name);
    const std::string prefix = std::string(name) + "." + address_of(domain) + ".";
    for (const Offered& one : offered)
      if (const auto key = prefix + one.op->name; !has_entry(options, key)) {
        check(ort::add_to_domain(domain, &one));
        check(ort::add_entry(options, key.c_str(), "1"));
      }
  });
}

}  // namespace opgraft::nodes
