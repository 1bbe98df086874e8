// Loads what `gemmtune bundle` wrote, and launches it. Needs C++17 and the CUDA driver alone.
//
//   gemmtune::Bundle bundle;
//   gemmtune::Status status = bundle.load("path/to/bundle");
//   status = bundle.launch("n=4096 k=4096 dtype=bf16", call, stream);
#pragma once
#include <cuda.h>

#include <map>
#include <memory>

#include "requirements.hpp"
#include "tensor_maps.hpp"

namespace gemmtune {

// It must outlive its launches, and any graph that has captured one.
class Bundle {
 public:
  Bundle() = default;

  // Loads every kernel into the current context. A failure leaves the bundle as it was.
  Status load(const std::string& folder) {
    const std::string path = folder + "/manifest.json";
    try {
      *this = Bundle(folder, detail::read_manifest(path));
      return {};
    } catch (const Status& refusal) {
      return refusal;
    } catch (const std::ios_base::failure&) {
      return {Error::kUnreadable, "cannot read the files of " + folder};
    } catch (const std::logic_error& error) {
      return {Error::kDamaged, path + " is malformed: " + error.what()};
    }
  }

  // The most that any launch needs.
  std::size_t workspace_bytes() const { return workspace_bytes_; }

  // Queues the problem with this key. It neither allocates nor waits, so a graph can capture it,
  // and any number of threads may call it. The context of `load` must be current.
  Status launch(std::string_view key, const Call& call, CUstream stream) const {
    if (call.m == 0) return {};
    const auto problem = problems_.find(key);
    if (problem == problems_.end()) {
      return {Error::kNotBundled, "the bundle lacks the problem " + std::string(key)};
    }
    for (const Kernel& kernel : problem->second.kernels) {
      if (call.m < kernel.plan.first_m || call.m > kernel.plan.last_m) continue;
      Status status = problem->second.requirements.check(call);
      return status.ok() ? run(kernel, call, stream) : status;
    }
    return {Error::kNotBundled,
            "the bundle lacks m = " + std::to_string(call.m) + " of " + std::string(key)};
  }

 private:
  struct Unload {
    void operator()(CUmodule module) const { cuModuleUnload(module); }
  };
  struct Kernel {
    detail::LaunchPlan plan;
    CUfunction function;
  };
  struct Problem {
    detail::Requirements requirements;
    std::vector<Kernel> kernels;
  };

  Bundle(const std::string& folder, const detail::Json& manifest) {
    check_device(folder, manifest["device"]);
    for (const detail::Json& field : manifest["argument_fields"].items) {
      fields_.push_back(detail::read_field(field));
    }
    for (const detail::Json& json : manifest["problems"].items) {
      Problem problem{{json, fields_}, {}};
      for (const detail::Json& kernel : json["kernels"].items) {
        const detail::LaunchPlan plan(kernel);
        workspace_bytes_ = std::max(workspace_bytes_, std::size_t(plan.workspace_bytes));
        problem.kernels.push_back({plan, load_function(folder, kernel)});
      }
      problems_.emplace(json["key"].text, std::move(problem));
    }
  }

  // Persistent kernels count on all their blocks running at once, so the SM count matters too.
  void check_device(const std::string& folder, const detail::Json& device) {
    const int arch = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                     attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    const int sm_count = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    if (arch != device["arch"].integer() || sm_count != device["sm_count"].integer()) {
      throw Status{Error::kWrongDevice,
                   folder + " is for sm_" + device["arch"].text + " with " +
                       device["sm_count"].text + " SMs, and this GPU is sm_" +
                       std::to_string(arch) + " with " + std::to_string(sm_count)};
    }
    has_pdl_ = arch >= 90;
  }

  CUfunction load_function(const std::string& folder, const detail::Json& kernel) {
    const std::string path = folder + "/" + kernel["cubin"]["file"].text;
    auto& module = modules_[path];
    if (!module) {
      const std::string image = detail::read_file(path);
      detail::check_crc(path, image, kernel["cubin"]["crc32"].integer());
      CUmodule loaded;
      require(cuModuleLoadData(&loaded, image.data()), "loading " + path);
      module.reset(loaded);
    }
    CUfunction function;
    int static_bytes;
    const int most_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    require(cuModuleGetFunction(&function, module.get(), kernel["symbol"].text.c_str()), path);
    require(cuFuncGetAttribute(&static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function), path);
    require(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                               most_bytes - static_bytes),
            path);
    return function;
  }

  Status run(const Kernel& kernel, const Call& call, CUstream stream) const {
    const detail::LaunchPlan& plan = kernel.plan;
    if (plan.workspace_bytes && !call.workspace) {
      return {Error::kBadCall, "the kernel needs a workspace"};
    }

    CUtensorMap maps[detail::kMaxTensorMaps];
    void* parameters[detail::kMaxTensorMaps + 1];
    std::size_t count = 0;
    for (const auto& map : plan.tensor_maps) {
      maps[count] = {};
      const CUresult result =
          map ? detail::recall_or_encode_map(*map, call, &maps[count]) : CUDA_SUCCESS;
      if (result) return driver_failure(result, "encoding a tensor map");
      parameters[count] = &maps[count];
      ++count;
    }
    unsigned char arguments[detail::kMaxArgumentBytes];
    std::memcpy(arguments, plan.arguments.data(), plan.arguments.size());
    for (const detail::Field& field : fields_) {
      const char* value = reinterpret_cast<const char*>(&call) + field.call_offset;
      std::memcpy(arguments + field.argument_offset, value, field.bytes);
    }
    parameters[count] = arguments;

    CUlaunchAttribute attributes[2] = {};
    CUlaunchConfig config = {};
    config.gridDimX = plan.grid.blocks(call.m);
    config.blockDimX = unsigned(plan.threads);
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1;
    config.sharedMemBytes = unsigned(plan.shared_bytes);
    config.hStream = stream;
    config.attrs = attributes;
    if (plan.cluster > 1) {
      attributes[config.numAttrs].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
      attributes[config.numAttrs++].value.clusterDim = {unsigned(plan.cluster), 1, 1};
    }
    if (call.pdl && has_pdl_) {
      attributes[config.numAttrs].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
      attributes[config.numAttrs++].value.programmaticStreamSerializationAllowed = 1;
    }
    const CUresult result = cuLaunchKernelEx(&config, kernel.function, parameters, nullptr);
    return result ? driver_failure(result, "the launch") : Status{};
  }

  static int attribute(CUdevice_attribute which) {
    CUdevice device;
    int value;
    require(cuCtxGetDevice(&device), "finding the current context");
    require(cuDeviceGetAttribute(&value, which, device), "asking about the GPU");
    return value;
  }

  static void require(CUresult result, const std::string& step) {
    if (result) throw driver_failure(result, step);
  }

  static Status driver_failure(CUresult result, const std::string& step) {
    const char* name = nullptr;
    cuGetErrorName(result, &name);
    return {Error::kDriver, step + " failed with " + (name ? name : "an unknown error")};
  }

  std::map<std::string, std::unique_ptr<CUmod_st, Unload>> modules_;
  std::map<std::string, Problem, std::less<>> problems_;
  std::vector<detail::Field> fields_;
  std::size_t workspace_bytes_ = 0;
  bool has_pdl_ = false;
};

}  // namespace gemmtune
