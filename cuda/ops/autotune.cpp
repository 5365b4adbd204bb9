// Choosing the FP32 product's tile: by a trial the first time that a shape comes.
#include <algorithm>
#include <map>
#include <mutex>
#include <tuple>

#include "cuda/ops/kernels.h"

namespace warpfuse::cuda {
namespace {

constexpr int64_t kTrialInputs = 1024;
constexpr int kTrialRuns = 3;

// The trial writes to the call's own output, which the real run then replaces.
float milliseconds(const OpsContext& context, const MatmulTile& tile, ops::LinearCall call,
                   TensorView weights) {
  call.x.columns = weights.columns = std::min(weights.columns, kTrialInputs);
  tile.launch(context, call, weights);
  return time_launches(context.stream, [&] {
    for (int run = 0; run < kTrialRuns; ++run) tile.launch(context, call, weights);
  });
}

const MatmulTile* fastest(const OpsContext& context, const ops::LinearCall& call,
                          const TensorView& weights) {
  const BesideCapture beside;
  std::map<float, const MatmulTile*> by_time;
  for (const MatmulTile& tile : matmul_tiles())
    by_time.emplace(milliseconds(context, tile, call, weights), &tile);
  return by_time.begin()->second;
}

// The largest that gives most multiprocessors some work.
const MatmulTile* guess(const OpsContext& context, int64_t rows, int64_t columns) {
  for (const MatmulTile& tile : matmul_tiles()) {
    const int64_t ctas =
        ceil_div<int64_t>(rows, tile.rows) * ceil_div<int64_t>(columns, tile.columns);
    if (rows >= tile.rows && 4 * ctas >= int64_t{3} * context.multiprocessors) return &tile;
  }
  return &matmul_tiles().back();
}

const MatmulTile* choose(const OpsContext& context, const ops::LinearCall& call,
                         const TensorView& weights) {
  static std::mutex mutex;
  static std::map<std::tuple<int, int64_t, int64_t, int64_t, bool>, const MatmulTile*> known;
  const std::tuple shape{context.index, ceil_div<int64_t>(call.x.rows, matmul_tiles().back().rows),
                         weights.rows, std::min(weights.columns, kTrialInputs),
                         weights.column_stride == 1};
  std::unique_lock lock(mutex);
  if (const auto found = known.find(shape); found != known.end()) return found->second;
  lock.unlock();  // the trial waits for the stream, which may be waiting for another thread's call
  if (context.capturing()) return guess(context, call.x.rows, weights.rows);
  const MatmulTile* tile = fastest(context, call, weights);
  lock.lock();
  return known.emplace(shape, tile).first->second;
}

}  // namespace

void run_matmul(const OpsContext& context, const ops::LinearCall& call, const TensorView& weights) {
  choose(context, call, weights)->launch(context, call, weights);
}

}  // namespace warpfuse::cuda
