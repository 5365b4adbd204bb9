#include "cpu/decoder.h"

#include <algorithm>
#include <cmath>

#include "quant/whole_rows.h"

namespace warpfuse::cpu {
namespace {

// Outputs of one task of a product.
constexpr int kTaskOutputs = 4 * kPanelRows;

// A spare cache line keeps the rows of a power-of-two width out of each other's cache sets.
Rows allocate_rows(Arena& arena, int rows, int width) {
  const size_t stride = round_up(width, kPanelRows) + Arena::kAlignment / sizeof(float);
  return {arena.allocate<float>(rows * stride), stride};
}

// The largest width_of(stage) among the layers' Linears.
template <class WidthOf>
int widest(const ResidentPlan& plan, WidthOf width_of) {
  int width = 0;
  for (const auto& stage : plan.layers) {
    if (const auto* linear = std::get_if<PackedLinear>(&stage)) {
      width = std::max(width, width_of(*linear));
    }
  }
  return width;
}

int outputs_of(const PackedLinear& stage) { return stage.matrix.rows; }
int gathered_by(const PackedLinear& stage) { return static_cast<int>(stage.input_order.size()); }

bool quantizes(const PackedLinear& stage, const Row& row) {
  return row.kind == RowKind::kPrompt && stage.prompt_inputs.codes != Codes::kNone;
}

// How many of the first rows can share a pass over a matrix.
int rows_in_pass(const PackedLinear& stage, std::span<const Row> rows) {
  const int most = std::min(kMaxProductRows, static_cast<int>(rows.size()));
  int count = 1;
  while (count < most && quantizes(stage, rows[count]) == quantizes(stage, rows[0])) ++count;
  return count;
}

// `y` may be `x`.
void normalize(const Norm& norm, const float* x, float* y, int size) {
  double mean = 0;
  if (norm.kind == NormKind::kLayer) {
    for (int index = 0; index < size; ++index) mean += x[index];
    mean /= size;
  }
  double squares = 0;
  for (int index = 0; index < size; ++index) squares += (x[index] - mean) * (x[index] - mean);
  const double scale = 1 / std::sqrt(squares / size + norm.epsilon);

  const auto* gain = reinterpret_cast<const float*>(norm.gain.data);
  const auto* bias = reinterpret_cast<const float*>(norm.bias.data);
  for (int index = 0; index < size; ++index) {
    const double scaled = (x[index] - mean) * scale * gain[index];
    y[index] = static_cast<float>(bias == nullptr ? scaled : scaled + bias[index]);
  }
}

// `turns` is [size / 2, {cos, sin}].
void rotate(const float* turns, float* head, int size) {
  float* upper = head + size / 2;
  for (int pair = 0; pair < size / 2; ++pair, turns += 2) {
    const float x = head[pair];
    const float y = upper[pair];
    head[pair] = x * turns[0] - y * turns[1];
    upper[pair] = y * turns[0] + x * turns[1];
  }
}

}  // namespace

Activations::Activations(const ResidentPlan& plan, int max_rows, Arena& arena) {
  const Dimensions& size = plan.dimensions;
  const int pass_rows = std::min(max_rows, kMaxProductRows);
  residual = allocate_rows(arena, max_rows, size.hidden_size);
  attention = allocate_rows(arena, max_rows, size.heads * size.head_size);
  hidden = allocate_rows(arena, max_rows, size.mlp_size);
  normed = allocate_rows(arena, pass_rows, size.hidden_size);
  gathered =
      allocate_rows(arena, pass_rows, std::max(widest(plan, gathered_by), gathered_by(plan.head)));
  products = allocate_rows(arena, pass_rows, widest(plan, outputs_of));
  logits = allocate_rows(arena, std::min(max_rows, kMaxHeadRows), size.vocab_size);
}

Decoder::Decoder(const ResidentPlan& plan, const KvPool& cache, const Activations& activations,
                 const Kernels& kernels, ThreadPool& pool)
    : plan_(plan), cache_(cache), activations_(activations), kernels_(kernels), pool_(pool) {}

void Decoder::run_layers(std::span<const Row> rows) {
  pool_.parallel_for(static_cast<int>(rows.size()),
                     [&](int index) { embed(rows[index], activations_.residual[index]); });
  for (const ResidentStage& stage : plan_.layers) run_stage(stage, rows);
}

void Decoder::run_stage(const ResidentStage& stage, std::span<const Row> rows) {
  std::visit([&](const auto& each) { run(each, rows); }, stage);
}

Rows Decoder::run_head(std::span<const int> indices) {
  const int count = static_cast<int>(indices.size());
  pool_.parallel_for(count, [&](int row) {
    normalize(plan_.head.prologue, activations_.residual[indices[row]], activations_.normed[row],
              plan_.dimensions.hidden_size);
  });
  project(plan_.head, /*quantized=*/false, activations_.normed, activations_.logits, count);
  return activations_.logits;
}

void Decoder::embed(const Row& row, float* residual) const {
  const auto& [tokens, positions, column_scales] = plan_.embed;
  for (int column = 0; column < tokens.columns; ++column) {
    residual[column] = tokens.at(row.token, column);
    if (column_scales != nullptr) residual[column] /= column_scales[column];
  }
  for (int column = 0; column < positions.columns; ++column) {
    residual[column] += positions.at(row.position, column);
  }
}

void Decoder::run(const PackedLinear& stage, std::span<const Row> rows) {
  for (int first = 0, count = 0; first < std::ssize(rows); first += count) {
    count = rows_in_pass(stage, rows.subspan(first));

    Rows x = activations_.normed;
    if (stage.input == Input::kResidual) {
      pool_.parallel_for(count, [&](int row) {
        normalize(stage.prologue, activations_.residual[first + row], x[row], stage.matrix.columns);
      });
    } else {
      x = (stage.input == Input::kHidden ? activations_.hidden : activations_.attention)
              .from(first);
    }

    if (observer_) observer_(stage, x, count);
    project(stage, quantizes(stage, rows[first]), x, activations_.products, count);

    pool_.parallel_for(count, [&](int row) {
      const int index = first + row;
      float* products = activations_.products[row];
      if (const auto* append = std::get_if<AppendToCache>(&stage.epilogue)) {
        append_to_cache(*append, rows[index], index, products);
      } else if (const auto* activation = std::get_if<Activate>(&stage.epilogue)) {
        activate(*activation, stage.matrix.rows > plan_.dimensions.mlp_size, index, products);
      } else {
        add_to_residual(index, products);
      }
    });
  }
}

Rows Decoder::gather(std::span<const int32_t> order, Rows x, int rows) {
  const Rows gathered = activations_.gathered;
  pool_.parallel_for(rows, [&](int row) {
    std::ranges::transform(order, gathered[row], [&](int32_t input) { return x[row][input]; });
  });
  return gathered;
}

// y = x Wᵀ + b. No later stage reads `x`, so it is quantised in place.
void Decoder::project(const PackedLinear& stage, bool quantized, Rows x, Rows y, int rows) {
  if (!stage.input_order.empty()) x = gather(stage.input_order, x, rows);
  const PackedMatrix& matrix = quantized ? stage.prompt_matrix : stage.matrix;
  if (quantized) {
    pool_.parallel_for(rows, [&](int row) {
      round_inputs(stage.prompt_inputs, {x[row], x[row] + matrix.columns});
    });
  }
  pool_.parallel_for(ceil_div(matrix.rows, kTaskOutputs), [&](int task) {
    const int begin = task * kTaskOutputs;
    const int end = std::min(begin + kTaskOutputs, matrix.padded_rows());
    for (int row = 0; row < rows; ++row) {
      std::copy(stage.bias + begin, stage.bias + end, y[row] + begin);
    }
    kernels_.multiply({.x = x,
                       .y = y,
                       .rows = rows,
                       .matrix = matrix,
                       .outputs = {begin, end},
                       .inputs = {0, matrix.columns}});
  });
}

void Decoder::append_to_cache(const AppendToCache& epilogue, const Row& row, int index,
                              float* products) {
  const Dimensions& size = plan_.dimensions;
  const Rows queries{products, static_cast<size_t>(size.head_size)};
  const Rows keys = queries.from(size.heads);
  const Rows values = keys.from(size.kv_heads);
  const auto prepare = [&](const Norm& norm, float* head) {
    if (norm.kind != NormKind::kNone) normalize(norm, head, head, size.head_size);
    if (!epilogue.rope) return;
    const size_t entry = static_cast<size_t>(row.position) * size.head_size;
    rotate(plan_.ropes[*epilogue.rope] + entry, head, size.head_size);
  };

  for (int head = 0; head < size.heads; ++head) prepare(epilogue.query_norm, queries[head]);
  std::copy(queries.data, keys.data, activations_.attention[index]);

  const int page = row.pages[row.position / kPageTokens];
  const int token = row.position % kPageTokens;
  for (int head = 0; head < size.kv_heads; ++head) {
    prepare(epilogue.key_norm, keys[head]);
    cache_.keys(page, {epilogue.layer, head}).write_row(token, keys[head]);
    cache_.values(page, {epilogue.layer, head}).write_column(token, values[head]);
  }
}

void Decoder::activate(const Activate& epilogue, bool gated, int index, float* products) {
  const int width = plan_.dimensions.mlp_size;
  float* hidden = activations_.hidden[index];
  kernels_.activate(epilogue.activation, {products, products + width});
  for (int column = 0; column < width; ++column) {
    hidden[column] = gated ? products[column] * products[width + column] : products[column];
  }
}

void Decoder::add_to_residual(int index, const float* products) {
  const int width = plan_.dimensions.hidden_size;
  float* residual = activations_.residual[index];
  for (int column = 0; column < width; ++column) residual[column] += products[column];
}

void Decoder::run(const Attention& stage, std::span<const Row> rows) {
  const Dimensions& size = plan_.dimensions;
  const int count = static_cast<int>(rows.size());
  const int group = size.heads / size.kv_heads;
  const int tasks_per_group = ceil_div(group, kMaxQueryHeads);

  // Rows vary fastest, so that a prompt's tasks find their KV head in the processor's cache.
  pool_.parallel_for(size.kv_heads * tasks_per_group * count, [&](int task) {
    const int index = task % count;
    const int kv_head = task / count / tasks_per_group;
    const int first = task / count % tasks_per_group * kMaxQueryHeads;  // within the group
    const Rows heads{activations_.attention[index], static_cast<size_t>(size.head_size)};
    const int position = rows[index].position;
    kernels_.attend({.heads = heads.from(kv_head * group + first),
                     .count = std::min(kMaxQueryHeads, group - first),
                     .head_size = size.head_size,
                     .scale = stage.scale,
                     .pool = &cache_,
                     .source = {stage.layer, kv_head},
                     .pages = rows[index].pages,
                     .positions = {first_visible(position, stage.window), position + 1}});
  });
}

}  // namespace warpfuse::cpu
