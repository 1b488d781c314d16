// Dropout on a vector of elements.
#pragma once

#include "../common/dropout.h"
#include "simd.h"

namespace conmt {
namespace {

// `index` is that of the first element.
CONMT_INLINE Floats apply_dropout(const Dropout& dropout, Floats values, int64_t index) {
  if (dropout.threshold == 0) return values;
  return dropout.is_kept(index, get_lane_indices()) ? values * dropout.dropout_scale : Floats{};
}

}  // namespace
}  // namespace conmt
