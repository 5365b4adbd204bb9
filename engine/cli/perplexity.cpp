// The perplexity command. The text is tokenized once and cut into windows that do not overlap, and
// every token but a window's first is predicted from those before it in its window.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>

#include "cli/commands.h"
#include "cli/console.h"
#include "cli/json_output.h"
#include "core/error.h"
#include "core/thread_pool.h"
#include "model/recipe.h"
#include "runtime/deployment.h"
#include "runtime/options.h"

namespace warpfuse::cli {
namespace {

constexpr int kDefaultWindow = 1024;

// Sums over predicted tokens, in nats.
struct Totals {
  int64_t tokens = 0;
  double loss = 0;
  double reference_loss = 0;
  double divergence = 0;  // KL(reference || model)
  int64_t agreements = 0;

  Totals operator+(const Totals& other) const {
    return {tokens + other.tokens, loss + other.loss, reference_loss + other.reference_loss,
            divergence + other.divergence, agreements + other.agreements};
  }

  double mean(double sum) const { return sum / static_cast<double>(tokens); }
};

// One row's logits from the model and from the reference.
Totals compare_row(std::span<const float> logits, std::span<const float> reference,
                   int32_t target) {
  const auto best = std::ranges::max_element(logits);
  const auto reference_best = std::ranges::max_element(reference);
  double mass = 0;
  double reference_mass = 0;
  double weighted_gap = 0;
  for (size_t token = 0; token < logits.size(); ++token) {
    const double weight = std::exp(reference[token] - *reference_best);
    mass += std::exp(logits[token] - *best);
    reference_mass += weight;
    weighted_gap += weight * (double{reference[token]} - logits[token]);
  }
  const double log_sum = *best + std::log(mass);
  const double reference_log_sum = *reference_best + std::log(reference_mass);
  return {
      .tokens = 1,
      .loss = log_sum - logits[target],
      .reference_loss = reference_log_sum - reference[target],
      .divergence = weighted_gap / reference_mass + log_sum - reference_log_sum,
      .agreements = best - logits.begin() == reference_best - reference.begin() ? 1 : 0,
  };
}

Totals compare_window(Engine& engine, Engine& reference, const TokenIds& window,
                      const EvaluateOptions& options, ThreadPool& pool) {
  const std::vector<float> logits = engine.logits(window, options);
  const std::vector<float> expected = reference.logits(window);
  const auto width = static_cast<size_t>(engine.info().vocab_size);
  std::vector<Totals> rows(window.size() - 1);
  pool.parallel_for(static_cast<int>(rows.size()), [&](int row) {
    rows[row] = compare_row(std::span(logits).subspan(row * width, width),
                            std::span(expected).subspan(row * width, width), window[row + 1]);
  });
  return std::accumulate(rows.begin(), rows.end(), Totals{});
}

Totals score_window(Engine& engine, const TokenIds& window, const EvaluateOptions& options) {
  const std::vector<float> scores = engine.score(window, options);
  return {.tokens = std::ssize(scores), .loss = -std::accumulate(scores.begin(), scores.end(), 0.)};
}

// Whole windows only, unless the text is shorter than one.
std::vector<TokenIds> cut_windows(const TokenIds& ids, const Arguments& arguments,
                                  const EngineInfo& info) {
  if (ids.size() < 2) {
    fail<Error>(arguments.operands[1], " has ", ids.size(), " tokens, and perplexity needs at ",
                "least 2; give a longer text");
  }
  const int64_t room = std::min<int64_t>(info.max_context, info.kv_cache_tokens);
  const int64_t wanted = arguments.window.value_or(std::clamp<int64_t>(room, 2, kDefaultWindow));
  if (wanted > room) {
    fail<std::invalid_argument>("a window has ", wanted, " tokens, but ",
                                room == info.max_context ? "max_context" : "kv_cache_tokens",
                                " is ", room, "; raise that, or lower --window");
  }
  const int64_t size = std::min(wanted, std::ssize(ids));
  std::vector<TokenIds> windows;
  for (auto first = ids.begin(); ids.end() - first >= size; first += size) {
    windows.emplace_back(first, first + size);
    if (std::ssize(windows) == arguments.windows) break;
  }
  return windows;
}

// Throws unless the reference reads the text as the same tokens.
void check_comparable(const Engine& engine, const Engine& reference, const std::string& text,
                      std::string_view folder) {
  const EngineInfo& info = reference.info();
  if (info.vocab_size == engine.info().vocab_size &&
      (!info.has_tokenizer || reference.tokenize(text) == engine.tokenize(text))) {
    return;
  }
  fail<std::invalid_argument>("--against-model ", folder, " has another vocabulary than MODEL, so ",
                              "their predictions cannot be compared; give MODEL's original");
}

// Widening codes does not bring back the weights that they were rounded from.
void warn_if_quantized(const std::string& reference, WeightFormat stored,
                       const EngineOptions& options) {
  if (!stored.quantized()) return;
  warn(options, concat("the reference, ", reference, ", is stored in ", name_of(stored.type),
                       ", so this comparison leaves out what quantising it lost; give the ",
                       "unquantised model with --against-model"));
}

void show(const Totals& totals, const std::vector<TokenIds>& windows, const EngineInfo& info,
          const Engine* reference, const Arguments& arguments) {
  const double perplexity = std::exp(totals.mean(totals.loss));
  JsonOutput json = {
      {"perplexity", perplexity},
      {"tokens", totals.tokens},
      {"windows", windows.size()},
      {"window", windows.front().size()},
      {"device", info.device},
      {"precision", info.precision},
      {"dtype", info.dtype},
      {"group_size", or_null(info.group_size)},
      {"bits_per_weight", info.bits_per_weight},
      {"prefill", info.prefill},
      {"prefill_weight_bytes", info.prefill_weight_bytes},
      {"kv_cache_dtype", info.kv_cache_dtype},
      {"path", arguments.decode_path ? "decode" : "prefill"},
  };
  std::string text =
      concat("perplexity ", fixed(perplexity, 4), " in ", precision_text(info), " (", totals.tokens,
             " tokens predicted, windows: ", windows.size(), " of ", windows.front().size(), ")\n");
  if (reference != nullptr) {
    const double expected = std::exp(totals.mean(totals.reference_loss));
    const double divergence = totals.mean(totals.divergence);
    const double agreement = totals.mean(static_cast<double>(totals.agreements));
    json.update({
        {"against", reference->info().precision},
        {"against_perplexity", expected},
        {"mean_kl", divergence},
        {"top1_agreement", agreement},
    });
    text += concat("perplexity ", fixed(expected, 4), " in ", reference->info().precision,
                   "\nchange ", fixed(100 * (perplexity / expected - 1), 3), "%\nmean KL ",
                   fixed(divergence, 7), "\ntop-1 agreement ", fixed(100 * agreement, 2), "%\n");
  }
  arguments.json ? print_json(json) : print(text);
}

}  // namespace

void run_perplexity(const Arguments& arguments) {
  expect_operands(arguments, {"MODEL", "FILE"});
  const std::string text = read_input(arguments.operands[1]);

  EngineOptions options = arguments.engine;
  options.kv_cache_tokens =
      options.kv_cache_tokens.value_or(arguments.window.value_or(kDefaultWindow));
  options.speculate = 0;  // which spares loading a drafter
  Engine engine(arguments.operands[0], options);
  note_engine(engine.info());
  const std::vector<TokenIds> windows =
      cut_windows(engine.tokenize(text), arguments, engine.info());

  std::optional<Engine> reference;
  if (arguments.against || arguments.against_model) {
    options.device = engine.info().device;
    options.precision = arguments.against.value_or("fp32");
    options.dtype = "auto";
    options.prefill = "exact";
    options.kv_cache_dtype = "auto";
    options.group_size.reset();
    if (arguments.against_model) options.adapter = arguments.against_adapter;
    const std::string folder = arguments.against_model.value_or(arguments.operands[0]);
    const Deployment deployment = deploy(folder, options);
    reference.emplace(deployment);
    if (arguments.against_model) check_comparable(engine, *reference, text, folder);
    warn_if_quantized(folder, stored_layer_format(deployment.plan), options);
  }

  const EvaluateOptions path{.decode_path = arguments.decode_path};
  ThreadPool pool(options.threads.value_or(0));
  Totals totals;
  for (size_t done = 0; done < windows.size(); ++done) {
    show_progress(concat("window ", done + 1, " of ", windows.size()));
    totals = totals + (reference ? compare_window(engine, *reference, windows[done], path, pool)
                                 : score_window(engine, windows[done], path));
  }
  show_progress("");
  show(totals, windows, engine.info(), reference ? &*reference : nullptr, arguments);
}

}  // namespace warpfuse::cli
