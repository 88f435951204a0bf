// One request to a backend. hrnfast/ops has checked and allocated everything here.
#pragma once

#include "tables.h"

namespace hrnfast {

// The numbers are shared with hrnfast/ops/launchers.py.
enum class Dtype { kFloat32, kFloat64, kFloat16, kBfloat16, kBool };
enum class Kind { kHrn, kFlat, kConditional };
enum class Reduction { kNone, kSum, kMean };
enum class Op {
  kMarginals,
  kLogMarginals,
  kPathSum,
  kSubtreeSum,
  kSubtreeMax,
  kMarginalsBackward,
  kLogMarginalsBackward,
  kSubtreeMaxBackward,
  kLoss,
  kDecode,
  kTopK,
};

// Rows are `stride` elements apart; 0 repeats one row. Null data means absent.
struct Matrix {
  void* data;
  int64_t stride;
  Dtype dtype;
  int64_t step = 1;  // between columns; only the CPU's inputs may have another

  template <class T>
  HRN_INLINE T* row(int64_t index) const {
    return static_cast<T*>(data) + index * stride;
  }
};

// Untyped pointers hold the type of the arithmetic: double for float64 scores, else float.
struct Call {
  Op op;
  Kind kind;
  int64_t rows;
  Matrix scores, allow;
  Matrix out;       // the result or the gradient; for a loss it may be absent
  Matrix upstream;  // the gradient of the result; for a loss, one value a row, and 1 if absent
  Matrix saved;     // the result of the forward pass

  const int64_t* target;
  void* weight;
  int64_t ignore_index;
  Reduction reduction;
  double smoothing;
  void *loss, *row_loss;
  double* total_weight;

  double temperature = 1, threshold;  // a threshold of 0 is none
  int32_t k, rank;                    // a rank of -1 means the classes
  int64_t *node, *path;
  void *confidence, *prob;

  HRN_INLINE bool wide() const { return scores.dtype == Dtype::kFloat64; }
  // The one request that only the CPU serves.
  HRN_INLINE bool masked_gradient() const {
    return (op == Op::kMarginalsBackward || op == Op::kLogMarginalsBackward) && allow.data &&
           kind != Kind::kFlat;
  }
  // Whether the program needs a second scratch array.
  HRN_INLINE bool paired() const {
    return (op >= Op::kMarginalsBackward && op <= Op::kSubtreeMaxBackward) || smoothing > 0;
  }
};

}  // namespace hrnfast
