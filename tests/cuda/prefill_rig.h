// A plan on the GPU with one prompt, whose prefill ops can be run and inspected singly.
#pragma once

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "cuda/runtime/prefill.h"
#include "cuda/runtime/resident_model.h"
#include "support/random_model.h"

namespace warpfuse::test {

class PrefillRig {
 public:
  // `multiprocessors` of 0 is all of them.
  PrefillRig(const Plan& plan, DType dtype, int rows, int multiprocessors = 0)
      : model_(cuda::ResidentModel::load(plan, config(dtype, rows), 1, stream_.get())),
        context_(model_.scratch().pass_context(multiprocessors, stream_.get())) {
    if (multiprocessors == 0) {
      cudaDeviceGetAttribute(&context_.multiprocessors, cudaDevAttrMultiProcessorCount, 0);
    }
    prepare_prefill(context_, ops());
    place_prompt(random_tokens(rows, plan.dimensions.vocab_size, 1));
  }

  const cuda::PassContext& context() const { return context_; }
  const cuda::Pass& pass() const { return pass_; }

  // All but the head.
  std::span<const cuda::PassOp> ops() const {
    return std::span(model_.scratch().pass_ops).first(model_.scratch().pass_ops.size() - 1);
  }

  void run(std::span<const cuda::PassOp> ops) const { run_prefill(context_, ops, pass_); }

  template <class T>
  void write(const void* to, const std::vector<T>& values) const {
    copy(const_cast<void*>(to), values.data(), values.size() * sizeof(T));
  }

  template <class T>
  std::vector<T> read(const void* from, size_t count) const {
    std::vector<T> values(count);
    copy(values.data(), from, count * sizeof(T));
    return values;
  }

 private:
  static BackendConfig config(DType dtype, int rows) {
    const int pages = ceil_div(rows, kPageTokens);
    return {dtype, rows, /*slots=*/1, pages, pages, rows};
  }

  void place_prompt(const std::vector<int32_t>& tokens) {
    const int count = static_cast<int>(tokens.size());
    const int tile_rows = context_.query_tile_rows();
    std::vector<cuda::Row> rows;
    std::vector<cuda::QueryTile> tiles;
    for (int row = 0; row < count; ++row) {
      rows.push_back({.token = tokens[row], .position = row, .residual = row});
      if (row % tile_rows == 0) tiles.push_back({row, std::min(tile_rows, count - row)});
    }
    std::vector<int32_t> pages(ceil_div(count, kPageTokens));
    std::iota(pages.begin(), pages.end(), 0);
    const cuda::RowLists& lists = model_.scratch().lists;
    write(lists.rows, rows);
    write(lists.tiles, tiles);
    write(model_.scratch().page_tables, pages);
    pass_ = {lists.rows, count, lists.tiles, static_cast<int>(tiles.size())};
  }

  void copy(void* to, const void* from, size_t bytes) const {
    cuda::check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_.get()), "copying");
    cuda::check(cudaStreamSynchronize(stream_.get()), "running the ops");
  }

  cuda::Stream stream_ = cuda::make_stream();
  cuda::ResidentModel model_;
  cuda::PassContext context_;
  cuda::Pass pass_{};
};

}  // namespace warpfuse::test
