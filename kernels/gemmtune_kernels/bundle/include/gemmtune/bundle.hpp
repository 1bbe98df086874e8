// Loads what `gemmtune bundle` wrote, and launches it. Needs C++17, the CUDA driver and
// the header-only library nlohmann/json.
//
//   gemmtune::Bundle bundle;
//   gemmtune::Status status = bundle.load("path/to/bundle");
//   status = bundle.launch("n=4096 k=4096 dtype=bf16", call, stream);
#pragma once
#include <cuda.h>

#include <map>
#include <memory>

#include "requirements.hpp"
#include "scratch.hpp"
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
    } catch (const detail::Json::exception& error) {
      return malformed(path, error);
    } catch (const std::logic_error& error) {
      return malformed(path, error);
    }
  }

  // The most that any launch needs.
  std::size_t workspace_bytes() const { return workspace_bytes_; }

  // What one launch needs, which is often nothing.
  std::size_t workspace_bytes(std::string_view key, std::int32_t m) const {
    const auto problem = problems_.find(key);
    const Kernel* kernel = problem == problems_.end() ? nullptr : problem->second.kernel_for(m);
    return kernel ? kernel->plan.workspace_bytes : 0;
  }

  // Queues the problem with this key. It never waits for the GPU, so a graph can capture it, and
  // any number of threads may call it. The context of `load` must be current.
  Status launch(std::string_view key, const Call& call, CUstream stream) const {
    if (call.m == 0) return {};
    const auto found = problems_.find(key);
    if (found == problems_.end()) {
      return {Error::kNotBundled, "the bundle lacks the problem " + std::string(key)};
    }
    const Problem& problem = found->second;
    const Kernel* kernel = problem.kernel_for(call.m);
    if (!kernel) {
      return {Error::kNotBundled,
              "the bundle lacks m = " + std::to_string(call.m) + " of " + std::string(key)};
    }
    if (Status status = problem.requirements.check(call); !status.ok()) return status;
    if (call.workspace || !kernel->plan.workspace_bytes) return run(problem, *kernel, call, stream);

    detail::Scratch scratch(stream);
    if (const CUresult result = scratch.take(kernel->plan.workspace_bytes)) {
      return driver_failure(result, "allocating a workspace, since the call has none,");
    }
    Call provided = call;
    provided.workspace = scratch.address();
    provided.pdl = false;  // The memory is this launch's only once the earlier work has ended.
    return run(problem, *kernel, provided, stream);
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

    const Kernel* kernel_for(std::int32_t m) const {
      for (const Kernel& kernel : kernels) {
        if (kernel.plan.first_m <= m && m <= kernel.plan.last_m) return &kernel;
      }
      return nullptr;
    }
  };

  Bundle(const std::string& folder, const detail::Json& manifest) {
    check_device(folder, manifest.at("device"));
    for (const detail::Json& field : manifest.at("argument_fields")) {
      fields_.push_back(detail::read_field(field));
    }
    for (const detail::Json& json : manifest.at("problems")) {
      Problem problem{{json, fields_}, {}};
      for (const detail::Json& kernel : json.at("kernels")) {
        const detail::LaunchPlan plan(kernel);
        workspace_bytes_ = std::max(workspace_bytes_, plan.workspace_bytes);
        problem.kernels.push_back({plan, load_function(folder, kernel)});
      }
      problems_.emplace(json.at("key").get<std::string>(), std::move(problem));
    }
  }

  // Persistent kernels count on all their blocks running at once, so the SM count matters too.
  void check_device(const std::string& folder, const detail::Json& device) {
    const int arch = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                     attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    const int sm_count = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    if (device.at("arch") != arch || device.at("sm_count") != sm_count) {
      throw Status{Error::kWrongDevice,
                   folder + " is for sm_" + device.at("arch").dump() + " with " +
                       device.at("sm_count").dump() + " SMs, and this GPU is sm_" +
                       std::to_string(arch) + " with " + std::to_string(sm_count)};
    }
    has_pdl_ = device.at("has_pdl");
  }

  CUfunction load_function(const std::string& folder, const detail::Json& kernel) {
    const std::string path = folder + "/" + kernel.at("cubin").at("file").get<std::string>();
    auto& module = modules_[path];
    if (!module) {
      const std::string image = detail::read_file(path);
      detail::check_crc(path, image, kernel.at("cubin").at("crc32"));
      CUmodule loaded;
      require(cuModuleLoadData(&loaded, image.data()), "loading " + path);
      module.reset(loaded);
    }
    const auto symbol = kernel.at("symbol").get<std::string>();
    CUfunction function;
    int static_bytes;
    const int most_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    require(cuModuleGetFunction(&function, module.get(), symbol.c_str()), path);
    require(cuFuncGetAttribute(&static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function), path);
    require(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                               most_bytes - static_bytes),
            path);
    return function;
  }

  Status run(const Problem& problem, const Kernel& kernel, const Call& call,
             CUstream stream) const {
    const detail::LaunchPlan& plan = kernel.plan;
    CUtensorMap maps[detail::kMaxTensorMaps];
    void* parameters[detail::kMaxTensorMaps + 1];
    std::size_t count = 0;
    for (const auto& map : plan.tensor_maps) {
      maps[count] = {};
      if (map && call.m >= map->least_m) {
        const auto tiling = detail::tiling_of(*map, call, problem.requirements.group_rows(call));
        const CUresult result = detail::recall_or_encode_map(tiling, &maps[count]);
        if (result) return driver_failure(result, "encoding a tensor map");
      }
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
    config.blockDimX = plan.threads;
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1;
    config.sharedMemBytes = plan.shared_bytes;
    config.hStream = stream;
    config.attrs = attributes;
    if (plan.cluster > 1) {
      attributes[config.numAttrs].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
      attributes[config.numAttrs++].value.clusterDim = {plan.cluster, 1, 1};
    }
    if (call.pdl && has_pdl_) {
      attributes[config.numAttrs].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
      attributes[config.numAttrs++].value.programmaticStreamSerializationAllowed = 1;
    }
    if (plan.zeroed_bytes) {
      const auto workspace = reinterpret_cast<CUdeviceptr>(call.workspace);
      const CUresult result = cuMemsetD8Async(workspace, 0, plan.zeroed_bytes, stream);
      if (result) return driver_failure(result, "clearing the workspace");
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

  static Status malformed(const std::string& path, const std::exception& error) {
    return {Error::kDamaged, path + " is malformed: " + error.what()};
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
