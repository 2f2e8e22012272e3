// Offers the solver to XLA, through its foreign function interface. balls/_kl/native.py calls it.

#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>

#include "problem.h"
#include "xla/ffi/api/ffi.h"

namespace wcgibbs {
namespace {

namespace ffi = xla::ffi;

// The calling thread takes jobs too, and waits only for jobs that have begun. So it cannot
// deadlock, even if it belongs to the pool and every other thread of the pool is busy.
void run_on_pool(ffi::ThreadPool& pool, int64_t count, const Job& job) {
  if (count == 1) return job(0);
  struct Progress {
    std::atomic<int64_t> begun{0}, finished{0};
  };
  // A helper may start after this call has returned. It then finds no job, and touches only this.
  auto progress = std::make_shared<Progress>();
  auto work = [progress, count, job = &job] {
    for (int64_t k; (k = progress->begun++) < count; ++progress->finished) (*job)(k);
  };
  for (int64_t k = std::min(count, pool.num_threads()); k > 1; --k)
    pool.Schedule(decltype(work)(work));
  work();
  while (progress->finished < count) std::this_thread::yield();
}

// The buffer has the shape (lanes..., row), with a length of 1 on each axis that shares its rows.
Operand operand_of(const ffi::AnyBuffer& buffer) {
  auto shape = buffer.dimensions();
  Operand operand{buffer.untyped_data(), std::vector<int64_t>(shape.size() - 1)};
  int64_t stride = shape.back();
  for (size_t axis = operand.strides.size(); axis-- > 0; stride *= shape[axis]) {
    operand.strides[axis] = shape[axis] == 1 ? 0 : stride;
  }
  return operand;
}

// The results are the fields in the order of `Field`, then the status, then the steps.
ffi::Error solve(ffi::ThreadPool pool, ffi::AnyBuffer losses, ffi::AnyBuffer weights,
                 ffi::AnyBuffer gammas, int32_t weighting, bool absolute, double rounding,
                 ffi::RemainingRets results) {
  if (results.size() != kNumFields + 2) {
    return ffi::Error::InvalidArgument("the native kernel is out of date: reinstall wcgibbs");
  }
  auto result = [&](int k) { return *results.get<ffi::AnyBuffer>(k).value(); };
  auto shape = result(0).dimensions();
  if (result(0).element_count() == 0) return ffi::Error::Success();
  Problem problem{{shape.begin(), shape.end() - 1},
                  losses.dimensions().back(),
                  shape.back(),
                  operand_of(losses),
                  operand_of(weights),
                  operand_of(gammas),
                  static_cast<Weighting>(weighting),
                  absolute,
                  rounding,
                  {},
                  static_cast<int32_t*>(result(kNumFields).untyped_data()),
                  static_cast<int32_t*>(result(kNumFields + 1).untyped_data())};
  for (int k = 0; k < kNumFields; ++k) problem.fields[k] = result(k).untyped_data();
  Solvers best = best_solvers();
  Solver* solver = losses.element_type() == ffi::F32 ? best.for_float : best.for_double;
  solver(problem, [&](int64_t count, const Job& job) { run_on_pool(pool, count, job); });
  return ffi::Error::Success();
}

}  // namespace
}  // namespace wcgibbs

#pragma GCC visibility push(default)

extern "C" const char* wcgibbs_instructions() { return wcgibbs::best_solvers().instructions; }

XLA_FFI_DEFINE_HANDLER_SYMBOL(wcgibbs_solve_kl, wcgibbs::solve,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Attr<int32_t>("weighting")
                                  .Attr<bool>("absolute")
                                  .Attr<double>("rounding")
                                  .RemainingRets());

#pragma GCC visibility pop
