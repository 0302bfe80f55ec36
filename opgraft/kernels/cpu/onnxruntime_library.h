// Offers a table of ops to onnxruntime. An op keeps no state, so any number of runs may share it.
// It is compiled once, and linked into each library.
#pragma once

#include <list>
#include <mutex>

#include "onnxruntime_node.h"

namespace opgraft::nodes {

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
