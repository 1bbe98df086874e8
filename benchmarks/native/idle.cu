// Kernels that do nothing, to time a bare launch.
struct Parameters {
  char bytes[PARAMETER_BYTES];
};

extern "C" __global__ void without_parameters() {}
extern "C" __global__ void with_parameters(Parameters) {}
