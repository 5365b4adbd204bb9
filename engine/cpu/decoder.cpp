#include "cpu/decoder.h"

#include <algorithm>

#include "cpu/attention.h"
#include "cpu/product_tasks.h"

namespace warpfuse::cpu {
namespace {

// A spare cache line keeps the rows of a power-of-two width out of each other's cache sets.
Rows allocate_rows(Arena& arena, int rows, int width) {
  const size_t stride = round_up(width, kPanelRows) + Arena::kAlignment / sizeof(float);
  return {arena.allocate<float>(rows * stride), stride};
}

// The largest width_of(stage) among the Linears.
template <class WidthOf>
int widest(const ResidentPlan& plan, WidthOf width_of) {
  int width = width_of(plan.head);
  for (const auto& stage : plan.layers) {
    if (const auto* linear = std::get_if<PackedLinear>(&stage)) {
      width = std::max(width, width_of(*linear));
    }
  }
  return width;
}

int inputs_of(const PackedLinear& stage) { return stage.matrix.columns; }
int gathered_by(const PackedLinear& stage) { return static_cast<int>(stage.input_order.size()); }

bool quantizes(const PackedLinear& stage, const Row& row) {
  return row.kind == RowKind::kPrompt && stage.prompt_inputs.codes != Codes::kNone;
}

// How many of the first rows can share a pass over a matrix.
int rows_in_pass(const PackedLinear& stage, std::span<const Row> rows) {
  const int most = std::min(kProductRows, static_cast<int>(rows.size()));
  int count = 1;
  while (count < most && quantizes(stage, rows[count]) == quantizes(stage, rows[0])) ++count;
  return count;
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
  const int pass_rows = std::min(max_rows, kProductRows);
  residual = allocate_rows(arena, max_rows, size.hidden_size);
  attention = allocate_rows(arena, max_rows, size.heads * size.head_size);
  hidden = allocate_rows(arena, max_rows, size.mlp_size);
  normed = allocate_rows(arena, pass_rows, size.hidden_size);
  gathered = allocate_rows(arena, pass_rows, widest(plan, gathered_by));
  operands = arena.allocate<std::byte>(operand_bytes(pass_rows, widest(plan, inputs_of)));
  heads = allocate_rows(arena, pass_rows, (size.heads + 2 * size.kv_heads) * size.head_size);
  logits = allocate_rows(arena, std::min(max_rows, kMaxHeadRows), size.vocab_size);
  splits = allocate_splits(size, max_rows, arena);
}

Decoder::Decoder(const ResidentPlan& plan, const KvPool& cache, const Activations& activations,
                 const Kernels& kernels, ThreadPool& pool)
    : plan_(plan), cache_(cache), activations_(activations), kernels_(kernels), pool_(pool) {}

void Decoder::run_layers(std::span<Row> rows, std::span<const int> wanted) {
  pool_.parallel_for(static_cast<int>(rows.size()),
                     [&](int index) { embed(rows[index], activations_.residual[index]); });
  for (const ResidentStage& stage : plan_.layers) {
    const auto* attention = std::get_if<Attention>(&stage);
    if (attention != nullptr && attention->layer == plan_.dimensions.layers - 1) {
      keep(rows, wanted);
      rows = rows.first(wanted.size());
    }
    run_stage(stage, rows);
  }
}

Rows Decoder::run_head(Range rows) {
  multiply(plan_.head, /*quantized=*/false, rows);
  return activations_.logits;
}

void Decoder::run_stage(const ResidentStage& stage, std::span<const Row> rows) {
  std::visit([&](const auto& each) { run(each, rows); }, stage);
}

void Decoder::embed(const Row& row, float* residual) const {
  const auto& [tokens, positions, column_scales] = plan_.embed;
  tokens.read_row(row.token, residual);
  if (column_scales != nullptr) {
    for (int column = 0; column < tokens.columns; ++column)
      residual[column] /= column_scales[column];
  }
  with_element_type(positions.dtype, [&]<class Element>() {
    for (int column = 0; column < positions.columns; ++column) {
      residual[column] += widen(*positions.address<Element>(row.position, column));
    }
  });
}

void Decoder::keep(std::span<Row> rows, std::span<const int> wanted) {
  for (int index = 0; index < std::ssize(wanted); ++index) {
    if (wanted[index] == index) continue;
    rows[index] = rows[wanted[index]];
    for (const Rows& values : {activations_.residual, activations_.attention}) {
      std::copy_n(values[wanted[index]], values.stride, values[index]);
    }
  }
}

void Decoder::run(const PackedLinear& stage, std::span<const Row> rows) {
  for (int first = 0, count = 0; first < std::ssize(rows); first += count) {
    count = rows_in_pass(stage, rows.subspan(first));
    multiply(stage, quantizes(stage, rows[first]), {first, first + count});
    if (const auto* append = std::get_if<AppendToCache>(&stage.epilogue)) {
      append_to_cache(*append, rows.subspan(first, count), activations_.attention.from(first));
    }
  }
}

void Decoder::run(const Attention& stage, std::span<const Row> rows) {
  const AttentionStep step{stage, plan_.dimensions, cache_, kernels_, pool_, activations_.splits};
  step.run(rows, activations_.attention);
}

Product Decoder::product_of(const PackedLinear& stage, bool quantized, Range rows) const {
  Product product{
      .matrix = quantized ? stage.prompt_matrix : stage.matrix,
      .bias = stage.bias,
      .quantizer = quantized ? stage.prompt_inputs : RowQuantizer{},
      .exact = cache_.precision() == DType::kF32,
      .rows = rows.end - rows.begin,
      .operands = activations_.operands,
  };
  std::visit(Overloaded{
                 [&](const AppendToCache&) { product.y = activations_.heads; },
                 [&](const WriteLogits&) { product.y = activations_.logits; },
                 [&](const AddToResidual&) {
                   product.finish = Finish::kAdd;
                   product.y = activations_.residual.from(rows.begin);
                 },
                 [&](const Activate& epilogue) {
                   product.finish = stage.gated ? Finish::kGate : Finish::kActivate;
                   product.activation = epilogue.activation;
                   product.y = activations_.hidden.from(rows.begin);
                 },
             },
             stage.epilogue);
  return product;
}

// A loop over the rows runs the prologue, and one over the panels the product and its epilogue.
void Decoder::multiply(const PackedLinear& stage, bool quantized, Range rows) {
  const Product product = product_of(stage, quantized, rows);
  Rows x = activations_.normed;
  if (stage.input == Input::kAttention) x = activations_.attention.from(rows.begin);
  if (stage.input == Input::kHidden) x = activations_.hidden.from(rows.begin);

  // Rows of one tile share cache lines in the operands.
  pool_.parallel_for(ceil_div(product.rows, kMaxTileRows), [&](int tile) {
    const int end = std::min((tile + 1) * kMaxTileRows, product.rows);
    for (int row = tile * kMaxTileRows; row < end; ++row) {
      float* inputs = x[row];
      if (stage.input == Input::kResidual) {
        kernels_.normalize(stage.prologue, activations_.residual[rows.begin + row], inputs,
                           product.matrix.columns);
      }
      if (!stage.input_order.empty()) {
        inputs = activations_.gathered[row];
        std::ranges::transform(stage.input_order, inputs, [&](int input) { return x[row][input]; });
      }
      kernels_.prepare(product, row, inputs);
    }
  });

  const int panels = product.matrix.panels();
  const int step = panels_per_task(product.matrix, pool_.threads());
  pool_.parallel_for(ceil_div(panels, step), [&](int task) {
    kernels_.multiply(product, {task * step, std::min((task + 1) * step, panels)});
  });
  if (observer_) observer_(stage, x, product.rows);
}

// A task has one KV head and its query heads, for about a panel of the cache's tokens.
void Decoder::append_to_cache(const AppendToCache& epilogue, std::span<const Row> rows,
                              Rows queries) {
  const Dimensions& size = plan_.dimensions;
  const int group = size.heads / size.kv_heads;
  const int count = static_cast<int>(rows.size());
  const int bands = ceil_div(count, kPanelRows);
  pool_.parallel_for(size.kv_heads * bands, [&](int task) {
    const int kv_head = task / bands;
    const int first = task % bands * kPanelRows;
    for (int index = first; index < std::min(first + kPanelRows, count); ++index) {
      const int position = rows[index].position;
      const Rows heads{activations_.heads[index], static_cast<size_t>(size.head_size)};
      const auto turned = [&](const Norm& norm, float* head) {
        if (norm.kind != NormKind::kNone) kernels_.normalize(norm, head, head, size.head_size);
        if (epilogue.rope) {
          rotate(plan_.ropes[*epilogue.rope] + position * heads.stride, head, size.head_size);
        }
        return head;
      };
      for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
        std::copy_n(turned(epilogue.query_norm, heads[head]), size.head_size,
                    queries[index] + head * heads.stride);
      }
      kernels_.append(cache_, {.key = turned(epilogue.key_norm, heads[size.heads + kv_head]),
                               .value = heads[size.heads + size.kv_heads + kv_head],
                               .page = rows[index].pages[position / kPageTokens],
                               .token = position % kPageTokens,
                               .head = {epilogue.layer, kv_head}});
    }
  });
}

}  // namespace warpfuse::cpu
