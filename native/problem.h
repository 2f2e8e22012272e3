// What a caller hands to the KL solver. Nothing here depends on XLA or on the vector instructions.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace wcgibbs {

// What `Problem::weights` holds: nothing, one byte for each atom, or one number for each atom.
enum class Weighting { kEqual, kMask, kWeights, kLogWeights };

// The values of `wcgibbs.Status` that this solver gives.
enum Status {
  kConverged = 0,
  kReference = 1,
  kSaturated = 2,
  kInfeasible = 3,
  kNonfinite = 4,
  kMaxSteps = 5,
  kInaccurate = 8,
};

// The real results, in the order of their buffers. `Tilt` in root.h defines kT to kKl.
enum Field { kRisk, kBeta, kLogMass, kT, kCentre, kOffset, kLogPartition, kKl, kScale, kNumFields };

// An array with a contiguous row for each lane. Lanes share rows along an axis whose stride is 0.
struct Operand {
  const void* data;
  std::vector<int64_t> strides;  // In entries, one for each axis of `Problem::lanes`.
};

// A lane is one set of atoms, which is solved at each of `num_radii` radii.
struct Problem {
  std::vector<int64_t> lanes;  // The shape of the array of lanes.
  int64_t num_atoms, num_radii;
  Operand losses, weights, gammas;
  Weighting weighting;
  bool absolute;    // Whether the log of the total mass is added to gamma, as for a `Measure`.
  double rounding;  // An absolute mass this near 1 counts as 1.

  // The results, each of shape (lanes..., num_radii).
  void* fields[kNumFields];
  int32_t* status;
  int32_t* steps;
};

// Calls `job(0)` to `job(count - 1)` on any threads, and returns when all have finished. A job may
// call it again. The work is never divided by the number of threads, so results do not depend on
// it.
using Job = std::function<void(int64_t)>;
using Workers = std::function<void(int64_t count, const Job& job)>;

// solve.cc is compiled once for each precision and instruction set, under these names.
using Solver = void(const Problem&, const Workers&);
Solver solve_float_baseline, solve_float_avx2, solve_float_avx512;
Solver solve_double_baseline, solve_double_avx2, solve_double_avx512;

// The best solvers that this processor can run.
struct Solvers {
  const char* instructions;
  Solver* for_float;
  Solver* for_double;
};

inline Solvers best_solvers() {
#ifdef WCGIBBS_FOR_X86
  if (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512bw")) {
    return {"AVX-512", solve_float_avx512, solve_double_avx512};
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return {"AVX2", solve_float_avx2, solve_double_avx2};
  }
#endif
  return {"128-bit vectors", solve_float_baseline, solve_double_baseline};
}

}  // namespace wcgibbs
