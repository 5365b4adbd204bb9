#include "cpu/executor.h"

#include <algorithm>

#include "cpu/product_tasks.h"

namespace warpfuse::cpu {
namespace {

// A spare cache line keeps the rows of a power-of-two width out of each other's cache sets.
size_t stride_for(int width) {
  return round_up(width, kPanelRows) + Arena::kAlignment / sizeof(float);
}

Rows allocate_rows(Arena& arena, int rows, int width) {
  return {arena.allocate<float>(rows * stride_for(width)), stride_for(width)};
}

std::vector<Rows> allocate_values(const Plan& plan, int rows, int output_rows, Arena& arena) {
  const BufferPlan buffers = plan_buffers(
      plan.dataflow(), [](Value value) { return sizeof(float) * stride_for(value.width); });
  std::vector<float*> memory;
  for (const BufferPlan::Buffer& buffer : buffers.buffers) {
    const size_t bytes = buffer.row_bytes * (buffer.is_output ? output_rows : rows);
    memory.push_back(arena.allocate<float>(bytes / sizeof(float)));
  }
  std::vector<Rows> values;
  for (const int buffer : buffers.buffer_of) {
    values.push_back(
        {buffer < 0 ? nullptr : memory[buffer], stride_for(plan.values[values.size()].width)});
  }
  return values;
}

// The most inputs of any Linear that `counts`.
template <class Predicate>
int most_inputs(const Plan& plan, Predicate counts) {
  int most = 0;
  for_each_linear(plan.stages, [&](const Linear& stage) {
    if (counts(stage)) most = std::max(most, stage.inputs());
  });
  return most;
}

bool quantizes(const PackedLinear& stage, const Row& row) {
  return row.kind == RowKind::kPrompt && stage.prefill_quantizer.type != QuantType::kNone;
}

// How many of the first rows can share a pass over a matrix.
int rows_in_pass(const PackedLinear& stage, std::span<const Row> rows) {
  const int most = std::min(kProductRows, static_cast<int>(rows.size()));
  int count = 1;
  while (count < most && quantizes(stage, rows[count]) == quantizes(stage, rows[0])) ++count;
  return count;
}

// `cos_sin` is [size / 2, {cos, sin}].
void rotate(const float* cos_sin, float* head, int size) {
  float* upper = head + size / 2;
  for (int pair = 0; pair < size / 2; ++pair, cos_sin += 2) {
    const float x = head[pair];
    const float y = upper[pair];
    head[pair] = x * cos_sin[0] - y * cos_sin[1];
    upper[pair] = y * cos_sin[0] + x * cos_sin[1];
  }
}

}  // namespace

Activations::Activations(const Plan& plan, int rows, int output_rows, Arena& arena)
    : values(allocate_values(plan, rows, output_rows, arena)) {
  const int pass_rows = std::min(rows, kProductRows);
  const auto norms = [](const Linear& stage) { return static_cast<bool>(stage.prologue); };
  const auto gathers = [](const Linear& stage) { return !stage.encoding.input_order.empty(); };
  const auto any = [](const Linear& /*stage*/) { return true; };
  normed = allocate_rows(arena, pass_rows, most_inputs(plan, norms));
  gathered = allocate_rows(arena, pass_rows, most_inputs(plan, gathers));
  operands = arena.allocate<std::byte>(operand_bytes(pass_rows, most_inputs(plan, any)));
  splits = allocate_splits(plan.caches(), rows, arena);
}

Executor::Executor(const ResidentPlan& plan, std::span<const KvPool> caches,
                   const Activations& activations, const Kernels& kernels, ThreadPool& pool)
    : plan_(plan), caches_(caches), activations_(activations), kernels_(kernels), pool_(pool) {}

void Executor::run(std::span<const ResidentStage> stages, std::span<const Row> rows) {
  for (const ResidentStage& stage : stages) {
    std::visit([&](const auto& each) { run(each, rows); }, stage);
  }
}

void Executor::keep_rows(std::span<Row> rows, std::span<const int> wanted,
                         std::span<const ValueId> values) {
  for (int index = 0; index < std::ssize(wanted); ++index) {
    if (wanted[index] == index) continue;
    rows[index] = rows[wanted[index]];
    for (const ValueId id : values) {
      std::copy_n(value(id)[wanted[index]], value(id).stride, value(id)[index]);
    }
  }
}

Rows Executor::run_head(const PackedLinear& head, Range rows) {
  multiply(head, /*quantized=*/false, rows, value(head.output));
  return value(head.output);
}

void Executor::run(const PackedEmbed& stage, std::span<const Row> rows) {
  const PackedMatrix& positions = stage.positions;
  pool_.parallel_for(static_cast<int>(rows.size()), [&](int index) {
    float* output = value(stage.output)[index];
    stage.tokens.read_row(rows[index].token, output);
    if (stage.column_scales != nullptr) {
      for (int column = 0; column < stage.tokens.columns; ++column)
        output[column] /= stage.column_scales[column];
    }
    with_element_type(positions.dtype, [&]<class Element>() {
      for (int column = 0; column < positions.columns; ++column) {
        output[column] += widen(*positions.address<Element>(rows[index].position, column));
      }
    });
  });
}

void Executor::run(const PackedLinear& stage, std::span<const Row> rows) {
  for (int first = 0, count = 0; first < std::ssize(rows); first += count) {
    count = rows_in_pass(stage, rows.subspan(first));
    const Rows output = value(stage.output).from(first);
    multiply(stage, quantizes(stage, rows[first]), {first, first + count}, output);
    if (stage.epilogue == Epilogue::kAppendToCache) {
      append_to_cache(stage, rows.subspan(first, count), output);
    }
  }
}

void Executor::run(const Attention& stage, std::span<const Row> rows) {
  const AttentionStep step{stage, caches_[stage.cache], kernels_, pool_, activations_.splits};
  step.run(rows, value(stage.queries), value(stage.output));
}

// A loop over the rows runs the prologue, and one over the panels the product and its epilogue.
void Executor::multiply(const PackedLinear& stage, bool quantized, Range rows, Rows output) {
  const Product product{
      .matrix = quantized ? stage.prefill_matrix : stage.matrix,
      .bias = stage.bias,
      .quantizer = quantized ? stage.prefill_quantizer : RowQuantizer{},
      .exact = stage.matrix.dtype == DType::kF32,
      .rows = rows.end - rows.begin,
      .operands = activations_.operands,
      .epilogue = stage.epilogue,
      .activation = stage.activation,
      .aux = stage.aux ? value(*stage.aux).from(rows.begin) : Rows{},
      .y = output,
  };
  const Rows input = value(stage.input).from(rows.begin);
  const Rows x = stage.prologue ? activations_.normed : input;

  // Rows of one tile share cache lines in the operands.
  pool_.parallel_for(ceil_div(product.rows, kMaxTileRows), [&](int tile) {
    const int end = std::min((tile + 1) * kMaxTileRows, product.rows);
    for (int row = tile * kMaxTileRows; row < end; ++row) {
      float* inputs = x[row];
      if (stage.prologue)
        kernels_.normalize(stage.prologue, input[row], inputs, product.matrix.columns);
      if (!stage.input_order.empty()) {
        inputs = activations_.gathered[row];
        std::ranges::transform(stage.input_order, inputs,
                               [&](int column) { return x[row][column]; });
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

// In place. A task has one KV head and its query heads, for about a panel of the cache's tokens.
void Executor::append_to_cache(const PackedLinear& stage, std::span<const Row> rows, Rows heads) {
  const CacheWrite& write = stage.cache_write;
  const KvPool& cache = caches_[write.cache];
  const HeadShape shape = write.shape;
  const int size = shape.head_size;
  const int count = static_cast<int>(rows.size());
  const int row_blocks = ceil_div(count, kPanelRows);

  // Null for a head that another Linear makes.
  const auto head_of = [&](int row, int head) -> float* {
    const int column = (head - write.first_head) * size;
    return column >= 0 && column < stage.matrix.rows ? heads[row] + column : nullptr;
  };
  const auto rotated = [&](const Norm& norm, int row, int head) {
    float* elements = head_of(row, head);
    if (elements == nullptr) return elements;
    if (norm) kernels_.normalize(norm, elements, elements, size);
    if (write.rope)
      rotate(plan_.ropes[*write.rope] + ptrdiff_t{rows[row].position} * size, elements, size);
    return elements;
  };
  const auto scaled = [&](float* elements, float scale) {
    if (elements == nullptr || scale == 1) return elements;
    for (float& element : std::span(elements, size)) element /= scale;
    return elements;
  };
  pool_.parallel_for(shape.kv_heads * row_blocks, [&](int task) {
    const int kv_head = task / row_blocks;
    const int first = task % row_blocks * kPanelRows;
    for (int row = first; row < std::min(first + kPanelRows, count); ++row) {
      for (int member = 0; member < shape.group(); ++member) {
        rotated(write.query_norm, row, kv_head * shape.group() + member);
      }
      kernels_.append(
          cache, {.key = scaled(rotated(write.key_norm, row, shape.first_key() + kv_head),
                                write.scales.key),
                  .value = scaled(head_of(row, shape.first_value() + kv_head), write.scales.value),
                  .page = rows[row].tables[cache.group()][rows[row].position / kPageTokens],
                  .token = rows[row].position % kPageTokens,
                  .head = kv_head});
    }
  });
}

}  // namespace warpfuse::cpu
