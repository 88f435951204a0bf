// Which kernel serves a call, and which phases the call goes through.
//
// A tree of many tiles takes several launches, each of which runs the program again from its start. A
// launch stops where `reaches(phase)` fails, and does once-only work where `emits(phase)` holds. For a
// tree of one tile both always hold.
#pragma once

#include "call.h"

namespace hrnfast {

enum Phase { kFirstUp, kFirstDown, kSecondUp, kThirdUp, kLastDown, kPhases };

// Whether the distribution comes from Choice::weigh, not from Steps::normalise alone.
HRN_INLINE bool weighed(const Call& call) {
  return call.op >= Op::kDecode || (call.allow.data && call.kind != Kind::kFlat);
}

inline bool has_phase(const Call& call, Phase phase) {
  if (weighed(call)) {
    const bool third = call.op < Op::kDecode || call.threshold > 0;
    const bool used[] = {call.kind == Kind::kConditional, call.kind != Kind::kFlat, true, third,
                         call.op == Op::kDecode};
    return used[phase];
  }
  const bool up_only = call.op == Op::kSubtreeSum || call.op == Op::kSubtreeMax || !call.out.data;
  return phase == kFirstUp ? call.op != Op::kPathSum : phase == kFirstDown && !up_only;
}

// Ops of one group share a kernel.
enum Group { kForward, kDenseGradient, kPlainLoss, kChoice, kBare };

HRN_INLINE Group group_of(const Call& call) {
  if (weighed(call)) return kChoice;
  if (call.op == Op::kLoss) return call.paired() ? kDenseGradient : kPlainLoss;
  if (call.op <= Op::kLogMarginals) return kForward;
  return call.op == Op::kMarginalsBackward || call.op == Op::kLogMarginalsBackward ? kDenseGradient : kBare;
}

}  // namespace hrnfast
