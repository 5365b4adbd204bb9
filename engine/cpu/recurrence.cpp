#include "cpu/recurrence.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace warpfuse::cpu {
namespace {

// Rows that pass a panel of S while it is in the nearest cache.
constexpr int kDeltaTileRows = 16;
static_assert(kPageTokens % kDeltaTileRows == 0, "a snapshot lies at the end of a tile");

// An entry of the ring has a row's query, key and value before the convolution, and then b and a.
int entry_floats(const DeltaShape& shape) { return 2 * shape.key_size + shape.value_size + 2; }

size_t matrix_floats(const DeltaShape& shape) {
  return static_cast<size_t>(shape.key_size) * round_up(shape.value_size, kPanelRows);
}

// A factor that leaves nothing would still make subnormal numbers, which some cores take long over.
float decay_of(float rate, float step) {
  const float softplus = std::max(step, 0.0F) + std::log1p(std::exp(-std::abs(step)));
  return rate * softplus > 60 ? 0 : std::exp(-rate * softplus);
}

class HeadTask {
 public:
  HeadTask(const RecurrenceStep& step, const Segment& segment, int first_row, int head)
      : step_(step),
        stage_(step.stage),
        shape_(stage_.shape),
        segment_(segment),
        first_row_(first_row),
        head_(head),
        block_(block_in(segment.state.pages)) {
    const int key_head = head / shape_.group() * shape_.key_size;
    parts_ = {{{key_head, 0, shape_.key_size},
               {shape_.first_key() + key_head, shape_.key_size, shape_.key_size},
               {shape_.first_value() + head * shape_.value_size, 2 * shape_.key_size,
                shape_.value_size}}};
  }

  void run() const {
    const RecurrentState& state = segment_.state;
    if (state.position == 0) {
      std::fill_n(block_, block_floats(shape_), 0.0F);
    } else if (!state.source.empty()) {
      std::copy_n(block_in(state.source), block_floats(shape_), block_);
    }

    const int end = segment_.position + static_cast<int>(segment_.tokens.size());
    const int first_guess = end - segment_.guesses;
    for (int position = state.position; position < first_guess;) {
      const int next = std::min(round_up(position + 1, kDeltaTileRows), first_guess);
      advance(block_, {position, next});
      position = next;
      for (const Snapshot& snapshot : state.snapshots) {
        if (snapshot.position == position)
          std::copy_n(block_, block_floats(shape_), block_in(snapshot.pages));
      }
    }
    if (first_guess < end) try_guesses({first_guess, end});
  }

 private:
  // Of the convolution's channels: the head's query, key or value.
  struct Part {
    int channel;  // its first
    int offset;   // in an entry of the ring
    int size;
  };

  float* block_in(StatePages pages) const {
    return step_.pages.block(pages, stage_.first_block + head_);
  }

  // Those before position 0 are still zeros when they are read.
  float* entry_at(int position) const {
    const ptrdiff_t index = (position + kKeptInputs) % kKeptInputs;
    return block_ + matrix_floats(shape_) + index * entry_floats(shape_);
  }

  int row_at(int position) const { return first_row_ + position - segment_.position; }

  void try_guesses(Range positions) const {
    static_assert(kMaxGuesses <= kDeltaTileRows);
    alignas(64) float copy[kMaxDeltaHeadSize * kMaxDeltaHeadSize];
    std::copy_n(block_, matrix_floats(shape_), copy);
    advance(copy, positions);
  }

  // Rows ahead of the segment are replayed: their inputs are in the ring, and they have no results.
  void advance(float* matrix, Range positions) const {
    std::array<DeltaRow, kDeltaTileRows> tile;
    const auto rows = std::span(tile).first(positions.end - positions.begin);
    for (int position = positions.begin; position < positions.end; ++position) {
      if (position >= segment_.position) keep_inputs(position);
      prepare(position, rows[position - positions.begin]);
    }
    step_.kernels.apply_delta_rule({matrix, shape_.key_size}, shape_.value_size, rows);
    for (int position = std::max(positions.begin, segment_.position); position < positions.end;
         ++position) {
      finish(row_at(position), rows[position - positions.begin].value);
    }
  }

  void keep_inputs(int position) const {
    const int row = row_at(position);
    float* entry = entry_at(position);
    for (const Part& part : parts_)
      entry = std::copy_n(step_.channels[row] + part.channel, part.size, entry);
    entry[0] = step_.b[row][head_];
    entry[1] = step_.a[row][head_];
  }

  void prepare(int position, DeltaRow& row) const {
    const auto& [query, key, value] = parts_;
    convolve(position, query, row.query);
    convolve(position, key, row.key);
    convolve(position, value, row.value);
    step_.kernels.normalize(stage_.query_norm, row.query, row.query, query.size);
    step_.kernels.normalize(stage_.key_norm, row.key, row.key, key.size);
    const float* b_and_a = entry_at(position) + value.offset + value.size;
    row.beta = 1 / (1 + std::exp(-b_and_a[0]));
    row.decay = decay_of(stage_.decay_rates[head_], b_and_a[1] + stage_.dt_bias[head_]);
  }

  void convolve(int position, Part part, float* results) const {
    std::fill_n(results, round_up(part.size, kPanelRows), 0.0F);
    for (int tap = 0; tap < kConvolutionTaps; ++tap) {
      const float* inputs = entry_at(position + tap + 1 - kConvolutionTaps) + part.offset;
      const float* weights = stage_.taps + ptrdiff_t{tap} * shape_.channels() + part.channel;
      for (int index = 0; index < part.size; ++index)
        results[index] += weights[index] * inputs[index];
    }
    step_.kernels.activate_row(Activation::kSilu, results, results, part.size);
  }

  void finish(int row, float* head) const {
    const int size = shape_.value_size;
    float* results = step_.results.from(row, head_ * size).data;
    step_.kernels.normalize(stage_.norm, head, head, size);
    step_.kernels.activate_row(Activation::kSilu, step_.z.from(row, head_ * size).data, results,
                               size);
    for (int index = 0; index < size; ++index) results[index] *= head[index];
  }

  const RecurrenceStep& step_;
  const PackedRecurrence& stage_;
  const DeltaShape shape_;
  const Segment& segment_;
  const int first_row_;
  const int head_;
  float* const block_;
  std::array<Part, 3> parts_;
};

}  // namespace

size_t block_floats(const DeltaShape& shape) {
  return matrix_floats(shape) + size_t{kKeptInputs} * entry_floats(shape);
}

// Each thread gets a share of every segment's heads, however unequal the segments are.
void RecurrenceStep::run(std::span<const Segment> segments, ThreadPool& pool) const {
  const auto count = static_cast<int>(segments.size());
  pool.parallel_for(stage.shape.value_heads * count, [&](int task) {
    int first_row = 0;
    for (const Segment& earlier : segments.first(task % count))
      first_row += static_cast<int>(earlier.tokens.size());
    HeadTask(*this, segments[task % count], first_row, task / count).run();
  });
}

}  // namespace warpfuse::cpu
