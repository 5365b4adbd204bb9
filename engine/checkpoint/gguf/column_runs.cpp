#include "checkpoint/gguf/column_runs.h"

#include <algorithm>
#include <memory>
#include <numeric>
#include <utility>

#include "quant/coded_rows.h"

namespace warpfuse::gguf {
namespace {

// A group that spans several runs is cut into smaller ones, which repeat its scale.
class GatheredRuns final : public StoredCodes {
 public:
  GatheredRuns(const Matrix& source, std::vector<int32_t> runs, int width)
      : StoredCodes(
            {.rows = source.rows(),
             .columns = source.columns(),
             .format = {source.format().type, std::gcd(source.format().group_size, width)}}),
        source_(source),
        runs_(std::move(runs)),
        width_(width) {}

  void read(int first_row, int count, CodedRows to) const override {
    const WeightFormat stored = source_.format();
    CodedBuffer buffer(stored, 1, header().columns);
    const CodedRows from = buffer.rows();
    for (int row = first_row; row < first_row + count; ++row) {
      source_.slice_rows(row, 1).read_codes(from);
      for (const int run : runs_) {
        const int first = run * width_;
        to.codes = std::copy_n(from.codes + first, width_, to.codes);
        to.subscales = std::copy_n(from.subscales + stored.subscales(first),
                                   stored.subscales(width_), to.subscales);
        for (int column = first; column < first + width_; column += header().format.group_size) {
          *to.scales++ = from.scales[column / stored.group_size];
        }
      }
    }
  }

 private:
  Matrix source_;
  std::vector<int32_t> runs_;
  int width_;
};

}  // namespace

Matrix gather_column_runs(const Matrix& source, std::vector<int32_t> runs) {
  const int width = source.columns() / static_cast<int>(runs.size());
  if (source.format().quantized() && width % kSmallestGroup == 0) {
    return Matrix(std::make_shared<GatheredRuns>(source, std::move(runs), width));
  }
  auto read = [source, runs = std::move(runs), width](int first_row, int count, float* to) {
    std::vector<float> from(source.columns());
    for (int row = first_row; row < first_row + count; ++row) {
      source.slice_rows(row, 1).read_floats(from.data());
      for (const int run : runs) to = std::copy_n(&from[run * width], width, to);
    }
  };
  return Matrix(ComputedRows{source.rows(), source.columns(), source.dtype(), std::move(read)});
}

}  // namespace warpfuse::gguf
