// Reports where `resolve` puts one group's rows. Thread r writes the address of row r.
#include "matrix.cuh"

struct Question {
  MatrixParam param;
  Striding mode;
  int group;
  char** row_addresses;
};

template <Striding kMode>
DEVICE char* row_address(const Question& question) {
  const auto& [param, mode, group, _] = question;
  const Group own = {group, param.offsets ? param.offsets[group] : 0};
  return resolve<Element(ELEMENT), kMode>(param, own).row(threadIdx.x);
}

extern "C" __global__ void resolve_probe(const Question question) {
  char*& answer = question.row_addresses[threadIdx.x];
  switch (question.mode) {
    case Striding::kFlat: answer = row_address<Striding::kFlat>(question); break;
    case Striding::kBlocked: answer = row_address<Striding::kBlocked>(question); break;
    case Striding::kIndexed: answer = row_address<Striding::kIndexed>(question); break;
  }
}
