// Divides a problem among the threads, and chooses a method for each lane.
//
// A task is one lane at one radius. Tasks are numbered as the results are laid out.

#include "binning.h"
#include "sampling.h"

namespace wcgibbs {
namespace {

constexpr int64_t kFewestRadiiForBins = 4, kFewestAtomsForBins = 8 * kNumBins;

// Where a lane's row begins in an operand.
int64_t start_of(const Problem& problem, const Operand& operand, int64_t lane) {
  int64_t start = 0;
  for (size_t axis = problem.lanes.size() - 1; axis > 0; --axis) {
    start += lane % problem.lanes[axis] * operand.strides[axis];
    lane /= problem.lanes[axis];
  }
  return start + lane * operand.strides[0];
}

Lane lane_at(const Problem& problem, int64_t index) {
  int64_t bytes = problem.weighting == Weighting::kMask ? 1 : sizeof(Real);
  return {static_cast<const Real*>(problem.losses.data) + start_of(problem, problem.losses, index),
          static_cast<const char*>(problem.weights.data) +
              bytes * start_of(problem, problem.weights, index),
          problem.weighting, problem.num_atoms};
}

// Up to kWidth consecutive tasks, one in each slot. The slots that are left over repeat the last.
struct Tasks {
  int64_t first, count;
  int64_t lanes[kWidth];
  Vec gamma;
  Mask active;

  Tasks(const Problem& problem, int64_t first, int64_t count) : first(first), count(count) {
    const Real* gammas = static_cast<const Real*>(problem.gammas.data);
    int64_t lane = first / problem.num_radii, radius = first % problem.num_radii;
    for (int j = 0; j < kWidth; ++j) {
      lanes[j] = lane;
      gamma[j] = gammas[start_of(problem, problem.gammas, lane) + radius];
      active[j] = j < count ? -1 : 0;
      if (j + 1 < count && ++radius == problem.num_radii) {
        radius = 0;
        ++lane;
      }
    }
  }

  void write(const Problem& problem, const Solution& solution) const {
    for (int k = 0; k < kNumFields; ++k) {
      store(solution.fields[k], count, static_cast<Real*>(problem.fields[k]) + first);
    }
    store(solution.status, count, problem.status + first);
    store(solution.steps, count, problem.steps + first);
  }
};

// Calls `solve` on the tasks from `begin` to `end`, `width` at a time, if each reads `size` atoms.
template <class Solve>
void share_out(const Problem& problem, const Workers& workers, int64_t begin, int64_t end,
               int64_t width, int64_t size, Solve solve) {
  // Each task also costs about as much as 16 atoms, whatever its size.
  int64_t share = width * ceil_divide(kShare, width * (size + 16));
  workers(ceil_divide(end - begin, share), [&](int64_t k) {
    int64_t last = std::min(end, begin + (k + 1) * share);
    for (int64_t first = begin + k * share; first < last; first += width) {
      Tasks tasks(problem, first, std::min(width, last - first));
      tasks.write(problem, solve(tasks));
    }
  });
}

Solution solve_directly(const Problem& problem, const Tasks& tasks, const Workers& workers) {
  if (problem.num_atoms >= kLongLane && tasks.count == 1) {
    auto quick = solve_from_sample(problem, lane_at(problem, tasks.lanes[0]), tasks.gamma, workers);
    if (quick) return *quick;
  }
  Batch batch([&](int j) { return lane_at(problem, tasks.lanes[j]); }, workers);
  Summary summary = summarize(batch, tasks.active);
  Regime regime(problem, summary, tasks.gamma);
  Mask interior = tasks.active & regime.is(kConverged);
  return conclude(summary, regime, find_tilt(batch, summary, regime.radius, interior));
}

// Solves all the radii of one lane on its bins, and on its atoms where the bins are too coarse.
void sweep(const Problem& problem, int64_t index, const Workers& workers) {
  Lane lane = lane_at(problem, index);
  Batch batch = Batch::of(lane, workers);
  Summary summary = summarize(batch, ~Mask{});
  std::optional<Binned> binned;
  if (Binned::suits(summary)) binned.emplace(lane, summary, workers);
  int64_t begin = index * problem.num_radii, end = begin + problem.num_radii;
  share_out(problem, workers, begin, end, kWidth, kNumBins, [&](const Tasks& tasks) {
    Regime regime(problem, summary, tasks.gamma);
    Mask interior = tasks.active & regime.is(kConverged);
    Root rough = binned ? binned->find_tilt(regime.radius, interior) : Root{};
    Root exact = find_tilt(batch, summary, regime.radius, interior & ~rough.found);
    Root root{choose(rough.found, rough.tilt, exact.tilt),
              where(rough.found, rough.steps, exact.steps), rough.found | exact.found};
    return conclude(summary, regime, root);
  });
}

}  // namespace

void WCGIBBS_SOLVER(const Problem& problem, const Workers& workers) {
  int64_t num_lanes = 1, size = problem.num_atoms;
  for (int64_t length : problem.lanes) num_lanes *= length;
  if (problem.num_radii >= kFewestRadiiForBins && size >= kFewestAtomsForBins) {
    return workers(num_lanes, [&](int64_t index) { sweep(problem, index, workers); });
  }
  // The lanes of a batch should fit in cache together, since each pass reads them all again.
  int64_t width = size >= kLongLane ? 1 : std::max(problem.num_radii, ceil_divide(kShare, size));
  share_out(problem, workers, 0, num_lanes * problem.num_radii, std::min<int64_t>(width, kWidth),
            size, [&](const Tasks& tasks) { return solve_directly(problem, tasks, workers); });
}

}  // namespace wcgibbs
