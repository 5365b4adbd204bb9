#include "cpu/executor.h"

#include <algorithm>

#include "cpu/product_tasks.h"
#include "cpu/recurrence.h"
#include "model/rope_table.h"

namespace warpfuse::cpu {
namespace {

std::vector<Rows> allocate_values(const Plan& plan, int rows, int output_rows, Arena& arena) {
  const BufferPlan buffers = plan_buffers(
      plan.dataflow(), [](Value value) { return sizeof(float) * stride_for(value.width); });
  std::vector<float*> memory;
  for (const BufferPlan::Buffer& buffer : buffers.buffers) {
    const bool is_exported =
        plan.exported && buffers.buffer_of[*plan.exported] == std::ssize(memory);
    const size_t bytes = buffer.row_bytes * (buffer.is_output && !is_exported ? output_rows : rows);
    memory.push_back(arena.allocate<float>(bytes / sizeof(float)));
  }
  std::vector<Rows> values;
  for (const int buffer : buffers.buffer_of) {
    values.push_back(
        {buffer < 0 ? nullptr : memory[buffer], stride_for(plan.values[values.size()].width)});
  }
  return values;
}

// The most that `width_of` gives for any Linear.
template <class WidthOf>
int widest(const Plan& plan, WidthOf width_of) {
  int most = 0;
  for_each_linear(plan.stages,
                  [&](const Linear& stage) { most = std::max(most, width_of(stage)); });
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

void rotate(const PackedRope& packed, int position, float* head, int size) {
  const int pairs = packed.rope.pairs();
  const float* cos_sin = packed.table + ptrdiff_t{position} * pairs * 2;
  float* upper = head + packed.rope.span_in(size) / 2;
  for (int pair = 0; pair < pairs; ++pair, cos_sin += 2) {
    const float x = head[pair];
    const float y = upper[pair];
    head[pair] = x * cos_sin[0] - y * cos_sin[1];
    upper[pair] = y * cos_sin[0] + x * cos_sin[1];
  }
}

}  // namespace

Activations::Activations(const Plan& plan, int rows, int output_rows, Arena& arena)
    : values(allocate_values(plan, rows, output_rows, arena)), experts(plan, rows, arena) {
  const int pass_rows = std::min(rows, kProductRows);
  const auto norms = [](const Linear& stage) { return stage.prologue ? stage.inputs() : 0; };
  const auto gathers = [](const Linear& stage) {
    return static_cast<int>(stage.encoding.input_order.size());
  };
  const auto post_norms = [](const Linear& stage) {
    return stage.post_norm.norm ? stage.outputs() : 0;
  };
  normed = allocate_rows(arena, pass_rows, widest(plan, norms));
  gathered = allocate_rows(arena, pass_rows, widest(plan, gathers));
  branch = allocate_rows(arena, pass_rows, widest(plan, post_norms));
  operands = arena.allocate<std::byte>(
      operand_bytes(pass_rows, widest(plan, std::mem_fn(&Linear::inputs))));
  splits = allocate_splits(plan, rows, arena);
}

Executor::Executor(const ResidentPlan& plan, const PagePool& pages, const Activations& activations,
                   const Kernels& kernels, ThreadPool& pool)
    : plan_(plan), pages_(pages), activations_(activations), kernels_(kernels), pool_(pool) {}

void Executor::run(std::span<const ResidentStage> stages, std::span<const Row> rows,
                   std::span<const Segment> segments) {
  for (const ResidentStage& stage : stages) {
    std::visit(Overloaded{[&](const PackedRecurrence& each) { run(each, segments); },
                          [&](const auto& each) { run(each, rows); }},
               stage);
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
    stage.tokens.read_row(std::min(rows[index].token, stage.tokens.rows - 1), output);
    if (stage.column_scales != nullptr) {
      for (int column = 0; column < stage.tokens.columns; ++column)
        output[column] /= stage.column_scales[column];
    }
    for (int column = 0; column < stage.tokens.columns; ++column) output[column] *= stage.scale;
    with_element_type(positions.dtype, [&]<class Element>() {
      for (int column = 0; column < positions.columns; ++column) {
        output[column] += widen(*positions.address<Element>(rows[index].position, column));
      }
    });
  });
}

void Executor::run(const PackedLinear& stage, std::span<const Row> rows) {
  if (stage.experts) return run_experts(stage, *stage.experts, static_cast<int>(rows.size()));
  for (int first = 0, count = 0; first < std::ssize(rows); first += count) {
    count = rows_in_pass(stage, rows.subspan(first));
    const Rows output = value(stage.output).from(first);
    const Range pass{first, first + count};
    multiply(stage, quantizes(stage, rows[first]), pass,
             stage.post_norm.norm ? activations_.branch : output);
    if (stage.post_norm.norm) add_normed_branch(stage, pass);
    if (stage.epilogue == Epilogue::kAppendToCache) {
      append_to_cache(stage, rows.subspan(first, count), output);
    }
  }
}

void Executor::run(const Attention& stage, std::span<const Row> rows) {
  const AttentionStep step{stage, pages_.cache(stage.cache), kernels_, pool_, activations_.splits};
  step.run(rows, value(stage.queries), value(stage.output));
}

void Executor::run(const PackedRecurrence& stage, std::span<const Segment> segments) {
  const RecurrenceStep step{.stage = stage,
                            .pages = pages_,
                            .kernels = kernels_,
                            .channels = value(stage.channels),
                            .z = value(stage.z),
                            .b = value(stage.b),
                            .a = value(stage.a),
                            .results = value(stage.output)};
  step.run(segments, pool_);
}

void Executor::run(const Route& stage, std::span<const Row> rows) {
  pool_.parallel_for(static_cast<int>(rows.size()), [&](int row) {
    choose_experts(stage, value(stage.logits)[row], value(stage.output)[row]);
  });
}

void Executor::run(const Normalize& stage, std::span<const Row> rows) {
  pool_.parallel_for(static_cast<int>(rows.size()), [&](int row) {
    kernels_.normalize(stage.norm, value(stage.input)[row], value(stage.output)[row],
                       static_cast<int>(stage.norm.gain.columns));
  });
}

void Executor::run_experts(const PackedLinear& stage, const ChosenExperts& experts, int rows) {
  for (int first = 0; first < rows; first += kExpertPassRows) {
    const auto rows_of = [&](std::optional<ValueId> id) {
      return id ? value(*id).from(first) : Rows{};
    };
    const ExpertsStep step{.stage = stage,
                           .experts = experts,
                           .kernels = kernels_,
                           .scratch = activations_.experts,
                           .routes = rows_of(experts.routing),
                           .input = rows_of(stage.input),
                           .shared = rows_of(experts.shared),
                           .residual = rows_of(stage.aux),
                           .output = rows_of(stage.output)};
    const int count = std::min(kExpertPassRows, rows - first);
    step.run(count, pool_);
    if (observer_) observer_(stage, stage.prologue ? step.scratch.normed : step.input, count);
  }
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
      .epilogue = stage.post_norm.norm ? Epilogue::kStore : stage.epilogue,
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

void Executor::add_normed_branch(const PackedLinear& stage, Range rows) {
  const int width = stage.matrix.rows;
  pool_.parallel_for(rows.end - rows.begin, [&](int row) {
    float* branch = activations_.branch[row];
    const float* residual = value(stage.aux.value())[rows.begin + row];
    float* output = value(stage.output)[rows.begin + row];
    kernels_.normalize(stage.post_norm.norm, branch, branch, width);
    for (int column = 0; column < width; ++column)
      output[column] = (residual[column] + branch[column]) * stage.post_norm.scale;
  });
}

// In place. A task has one KV head and its query heads, for about a panel of the cache's tokens.
void Executor::append_to_cache(const PackedLinear& stage, std::span<const Row> rows, Rows heads) {
  const CacheWrite& write = stage.cache_write;
  const KvPool& cache = pages_.cache(write.cache);
  const HeadShape shape = write.shape;
  const int size = shape.head_size;
  const int count = static_cast<int>(rows.size());
  const int row_blocks = ceil_div(count, kPanelRows);

  // Null for a head that another Linear makes.
  const auto head_of = [&](int row, int head) -> float* {
    const int column = (head - write.first_head) * size;
    return column >= 0 && column < stage.matrix.rows ? heads[row] + column : nullptr;
  };
  const PackedRope* rope = write.rope ? &plan_.ropes[*write.rope] : nullptr;
  const auto normed = [&](const Norm& norm, int row, int head) {
    float* elements = head_of(row, head);
    if (elements != nullptr && norm) kernels_.normalize(norm, elements, elements, size);
    return elements;
  };
  const auto rotated = [&](const Norm& norm, int row, int head) {
    float* elements = normed(norm, row, head);
    if (elements != nullptr && rope != nullptr) rotate(*rope, rows[row].position, elements, size);
    return elements;
  };
  const auto divided = [&](float* elements, float divisor) {
    if (elements == nullptr || divisor == 1) return elements;
    for (float& element : std::span(elements, size)) element /= divisor;
    return elements;
  };
  pool_.parallel_for(shape.kv_heads * row_blocks, [&](int task) {
    const int kv_head = task / row_blocks;
    const int first = task % row_blocks * kPanelRows;
    for (int row = first; row < std::min(first + kPanelRows, count); ++row) {
      const float factor = rope != nullptr ? query_factor(rope->rope, rows[row].position) : 1;
      for (int member = 0; member < shape.group(); ++member) {
        const int query = shape.query(kv_head * shape.group() + member);
        divided(rotated(write.query_norm, row, query), 1 / factor);
      }
      kernels_.append(
          cache, {.key = divided(rotated(write.key_norm, row, shape.first_key() + kv_head),
                                 write.scales.key),
                  .value = divided(normed(write.value_norm, row, shape.first_value() + kv_head),
                                   write.scales.value),
                  .page = rows[row].tables[cache.group()][rows[row].position / kPageTokens],
                  .token = rows[row].position % kPageTokens,
                  .head = kv_head});
    }
  });
}

}  // namespace warpfuse::cpu
