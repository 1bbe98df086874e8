// Follows the kernel's source, and gives the launcher one function to call.
#pragma once
#include "machine.h"

namespace entry {

template <class T>
T next_parameter(const char*& bytes) {
  T value;
  __builtin_memcpy(static_cast<void*>(&value), bytes, sizeof value);
  bytes += sizeof value;
  return value;
}

template <class Signature>
struct Kernel;

template <class... Parameters>
struct Kernel<void(Parameters...)> {
  static constexpr int kParameterBytes = (0 + ... + sizeof(Parameters));

  // Only braces evaluate their arguments in order, hence the constructor.
  Kernel(const Parameters&... parameters) { EMULATED_KERNEL(parameters...); }
  static void call(const char* bytes) { Kernel{next_parameter<Parameters>(bytes)...}; }
};

}  // namespace entry

extern "C" __attribute__((visibility("default"))) const char* run_kernel(
    int blocks, int threads, int shared_bytes, int cluster, const char* parameters, int bytes) {
  using Kernel = entry::Kernel<decltype(EMULATED_KERNEL)>;
  if (bytes != Kernel::kParameterBytes) return "the kernel's parameters have another size";
  return machine::run({blocks, threads, shared_bytes, cluster, Kernel::call, parameters});
}
