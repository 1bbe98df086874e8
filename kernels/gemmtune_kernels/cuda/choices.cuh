// A router's choices, [tokens, top_k], as each kernel that sorts them receives them.
#pragma once
#include "types.cuh"

constexpr int kElsewhere = -1;

// `ChoicesParam` in arguments.py.
struct Choices {
  const int* ids;
  const int* expert_map;  // Or null.
  int* positions;         // Where each choice's row is to be written.
  int id_words;           // Two for 64-bit ids.
  int experts, groups, top_k, total;

  DEVICE int id(int choice) const {
    const int* words = ids + choice * id_words;
    const int low = choice < total ? words[0] : kElsewhere;
    const int high = choice < total && id_words > 1 ? words[1] : 0;
    return high ? kElsewhere : low;
  }

  DEVICE int group_of(int id) const {
    if (u32(id) >= u32(experts)) return kElsewhere;
    const int group = expert_map ? expert_map[id] : id;
    return u32(group) < u32(groups) ? group : kElsewhere;
  }
};
