// A libcuda.so.1 that runs nothing. It describes an H100, and prints each piece of work that is
// queued on a stream as a line of JSON.
#include <cuda.h>
#include <dlfcn.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

namespace {

constexpr unsigned long long kMapTag = 0x70616D726F736E65;
constexpr int kGemmArgsBytes = 288;
thread_local int context_depth = 0;

struct Loaded {
  unsigned long long image_hash;
  std::string symbol;
};

int setting(const char* name, int fallback) {
  const char* text = std::getenv(name);
  return text ? std::atoi(text) : fallback;
}

std::string hex(const void* data, int size) {
  std::string text;
  for (int i = 0; i < size; ++i) {
    const unsigned char byte = static_cast<const unsigned char*>(data)[i];
    text += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
  }
  return text;
}

// Unused maps are zero, whereas GemmArgs begins with A's address.
bool is_map(const void* parameter) {
  unsigned long long first;
  std::memcpy(&first, parameter, sizeof first);
  return first == kMapTag || first == 0;
}

CUresult in_context() { return context_depth ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT; }

__attribute__((format(printf, 1, 2))) CUresult report(const char* format, ...) {
  std::va_list values;
  va_start(values, format);
  std::vprintf(format, values);
  va_end(values);
  std::puts("");
  std::fflush(stdout);
  return in_context();
}

template <class Out, class Value>
CUresult give(Out* out, Value value) {
  *out = (Out)value;
  return CUDA_SUCCESS;
}

CUresult card_uuid(CUuuid* uuid, CUdevice) {
  for (int i = 0; i < 16; ++i) uuid->bytes[i] = char(17 * i);
  return CUDA_SUCCESS;
}

CUresult slice_or_card_uuid(CUuuid* uuid, CUdevice device) {
  const int slice = setting("FAKE_DRIVER_MIG_SLICE", 0);
  if (!slice) return card_uuid(uuid, device);
  std::memset(uuid->bytes, slice, sizeof uuid->bytes);
  return CUDA_SUCCESS;
}

}  // namespace

CUresult cuGetProcAddress(const char* symbol, void** function, int version, cuuint64_t,
                          CUdriverProcAddressQueryResult*) {
  if (symbol == std::string("cuDeviceGetUuid")) {
    return give(function, version < 11040 ? card_uuid : slice_or_card_uuid);
  }
  void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(self, (std::string(symbol) + "_v2").c_str());
  if (!*function) *function = dlsym(self, symbol);
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned) { return CUresult(setting("FAKE_DRIVER_INIT_STATUS", 0)); }
CUresult cuGetErrorName(CUresult, const char** name) { return give(name, "CUDA_ERROR"); }
CUresult cuDriverGetVersion(int* version) { return give(version, 13000); }
CUresult cuDeviceGetCount(int* count) { return give(count, 1); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return give(device, ordinal); }
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return give(bytes, 80ull << 30); }
CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  const char* profile = setting("FAKE_DRIVER_MIG_SLICE", 0) ? " MIG 1g.10gb" : "";
  std::snprintf(name, size, "Fake GPU%s", profile);
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  const int arch = setting("FAKE_DRIVER_ARCH", 90);
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return give(value, arch / 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return give(value, arch % 10);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return give(value, setting("FAKE_DRIVER_SMS", 132));
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return give(value, 50 << 20);
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return give(value, 2619000);
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return give(value, 5120);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return give(value, 232448);
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return give(context, 0xC0l); }
CUresult cuCtxGetCurrent(CUcontext* context) { return give(context, context_depth ? 0xC0l : 0l); }
CUresult cuCtxGetDevice(CUdevice* device) { return *device = 0, in_context(); }
CUresult cuCtxSetCurrent(CUcontext) { return give(&context_depth, 1); }
CUresult cuCtxPushCurrent(CUcontext) { return give(&context_depth, context_depth + 1); }
CUresult cuCtxPopCurrent(CUcontext*) { return give(&context_depth, context_depth - 1); }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode*) { return CUDA_SUCCESS; }

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  static CUdeviceptr next = 1ull << 40;
  if (bytes > 80ull << 30) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = next;
  next += bytes;
  return in_context();
}
CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream stream) {
  if (const int status = setting("FAKE_DRIVER_POOL_STATUS", 0)) return CUresult(status);
  if (const CUresult result = cuMemAlloc(address, bytes)) return result;
  return report(R"({"allocate": %llu, "bytes": %zu, "stream": %zu})", *address, bytes,
                size_t(stream));
}
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  return report(R"({"free": %llu, "stream": %zu})", address, size_t(stream));
}
CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t bytes, CUstream stream) {
  return report(R"({"clear": %llu, "value": %d, "bytes": %zu, "stream": %zu})", address, value,
                bytes, size_t(stream));
}
CUresult cuStreamCreate(CUstream* stream, unsigned) { return give(stream, 0x50l); }
CUresult cuStreamSynchronize(CUstream) { return in_context(); }
CUresult cuStreamDestroy(CUstream) { return in_context(); }

// A module is known by a hash of its ELF header, in which the offsets depend on all the rest.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = (CUmodule) new Loaded{std::hash<std::string>()(hex(image, 64)), ""};
  return in_context();
}
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* symbol) {
  return give(function, new Loaded{((Loaded*)module)->image_hash, symbol});
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute, CUfunction) { return give(value, 0); }
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return in_context(); }

// A map is a tag, and then all that was asked for.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* extents, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  struct {
    cuuint64_t tag, address, strides[4];
    cuuint32_t extents[5], box[5], steps[5];
    unsigned char rank, type, interleave, swizzle, promotion, fill, unused[14];
  } fields = {};
  static_assert(sizeof fields == sizeof *map);
  if (rank > 5 || size_t(address) % 16) return CUDA_ERROR_INVALID_VALUE;
  for (cuuint32_t i = 0; i < rank; ++i) {
    if (!extents[i] || !box[i] || box[i] > 256) return CUDA_ERROR_INVALID_VALUE;
    if (i && (!strides[i - 1] || strides[i - 1] % 16)) return CUDA_ERROR_INVALID_VALUE;
    if (i) fields.strides[i - 1] = strides[i - 1];
    fields.extents[i] = extents[i], fields.box[i] = box[i], fields.steps[i] = steps[i];
  }
  fields.tag = kMapTag, fields.address = size_t(address), fields.rank = rank, fields.type = type;
  fields.interleave = interleave, fields.swizzle = swizzle;
  fields.promotion = promotion, fields.fill = fill;
  std::memcpy(map, &fields, sizeof fields);
  return in_context();
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void**) {
  if (const int status = setting("FAKE_DRIVER_LAUNCH_STATUS", 0)) return CUresult(status);
  if (!context_depth) return in_context();
  unsigned cluster = 1, pdl = 0;
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    const CUlaunchAttribute& attribute = config->attrs[i];
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
      const auto& shape = attribute.value.clusterDim;
      cluster = shape.x * shape.y * shape.z;
    } else if (attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
      pdl = attribute.value.programmaticStreamSerializationAllowed;
    }
  }
  std::string maps;
  for (; is_map(*parameters); ++parameters) {
    maps += hex(*parameters, sizeof(CUtensorMap));
  }
  const Loaded& loaded = *(Loaded*)function;
  return report(
      R"({"symbol": "%s", "image": %llu, "grid": [%u, %u, %u], "block": [%u, %u, %u], )"
      R"("shared_bytes": %u, "cluster": %u, "pdl": %u, "stream": %zu, "maps": "%s", "args": "%s"})",
      loaded.symbol.c_str(), loaded.image_hash, config->gridDimX, config->gridDimY,
      config->gridDimZ, config->blockDimX, config->blockDimY, config->blockDimZ,
      config->sharedMemBytes, cluster, pdl, size_t(config->hStream), maps.c_str(),
      hex(*parameters, kGemmArgsBytes).c_str());
}

CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, CUstream, void**, void**) {
  return in_context();
}
