// Binds include/warpfuse/engine.h, name for name, but for its options.
#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <warpfuse/engine.h>

#include "bindings/bindings.h"
#include "bindings/gil.h"
#include "bindings/python_mask.h"
#include "runtime/deployment.h"

namespace py = pybind11;

namespace warpfuse {
namespace {

// Results cross as dictionaries, which are the keyword arguments of Python's data classes.

py::list to_python(const std::vector<TopLogprobs>& tokens) {
  py::list result;
  for (const TopLogprobs& best : tokens) result.append(py::dict(py::cast(best)));
  return result;
}

py::dict to_python(const Event& event) {
  py::dict fields;
  fields["text"] = event.text;
  fields["token_ids"] = event.token_ids;
  fields["logprobs"] = event.logprobs;
  fields["top_logprobs"] = to_python(event.top_logprobs);
  fields["prompt_logprobs"] = event.prompt_logprobs;
  fields["prompt_top_logprobs"] = to_python(event.prompt_top_logprobs);
  return fields;
}

py::dict to_python(const Completion& completion) {
  py::dict fields;
  fields["text"] = completion.text;
  fields["token_ids"] = completion.token_ids;
  fields["finish_reason"] = name_of(completion.finish_reason);
  fields["prompt_tokens"] = completion.prompt_tokens;
  fields["cached_tokens"] = completion.cached_tokens;
  fields["logprobs"] = completion.logprobs;
  fields["top_logprobs"] = to_python(completion.top_logprobs);
  fields["prompt_logprobs"] = completion.prompt_logprobs;
  fields["prompt_top_logprobs"] = to_python(completion.prompt_top_logprobs);
  fields["time_to_first_token"] = completion.time_to_first_token;
  fields["total_time"] = completion.total_time;
  fields["drafted_tokens"] = completion.drafted_tokens;
  fields["speculated_tokens"] = completion.speculated_tokens;
  return fields;
}

py::dict to_python(const EngineStats& stats) {
  py::dict fields;
  fields["running"] = stats.running;
  fields["waiting"] = stats.waiting;
  fields["kv_cache_tokens_used"] = stats.kv_cache_tokens_used;
  fields["kv_cache_tokens_allocated"] = stats.kv_cache_tokens_allocated;
  fields["preemptions"] = stats.preemptions;
  fields["drafted_tokens"] = stats.drafted_tokens;
  fields["speculated_tokens"] = stats.speculated_tokens;
  return fields;
}

// A buffer that NumPy wraps without a copy, since logits can fill gigabytes. It is no py::array,
// whose first use drops the GIL through the guard that WithoutGil replaces.
struct Floats {
  std::vector<float> values;
};

void bind_floats(py::module_& module) {
  py::class_<Floats>(module, "Floats", py::buffer_protocol()).def_buffer([](Floats& floats) {
    return py::buffer_info(floats.values.data(), std::ssize(floats.values));
  });
}

template <class Call>
auto without_gil(const Call& call) {
  const WithoutGil released;
  return call();
}

void bind_stream(py::module_& module) {
  py::class_<Stream, Owned<Stream>>(module, "Stream")
      .def("wait_for_event", &Stream::wait_for_event, Released())
      .def("wait_for_end", &Stream::wait_for_end, Released())
      .def("cancel", &Stream::cancel, Released())
      .def("next",
           [](Stream& stream, bool all) -> py::object {
             const std::optional<Event> event =
                 without_gil([&] { return all ? stream.next_all() : stream.next(); });
             if (!event) return py::none();
             return to_python(*event);
           })
      .def("completion", [](Stream& stream) {
        return to_python(without_gil([&] { return stream.completion(); }));
      });
}

// Returns the engine, its tokenizer or null, and what it warned of.
auto load_engine(const std::filesystem::path& model, EngineOptions options) {
  std::vector<std::string> warnings;
  std::shared_ptr<Tokenizer> tokenizer;
  Engine* engine = nullptr;
  {
    WithoutGil released;
    options.warn = [&](const std::string& warning) { warnings.push_back(warning); };
    options.poll = [&] { released.check_signals(); };
    const Deployment deployment = deploy(model, options);
    tokenizer = std::const_pointer_cast<Tokenizer>(deployment.tokenizer);
    engine = new Engine(deployment);
  }
  return std::tuple(Owned<Engine>(engine), std::move(tokenizer), std::move(warnings));
}

template <auto kMethod>
Floats evaluate(Engine& engine, const Prompt& prompt, bool decode_path, std::optional<int> start,
                const std::string& cache_salt) {
  WithoutGil released;
  const auto poll = [&] { released.check_signals(); };
  return {(engine.*kMethod)(prompt, {decode_path, poll, start, cache_salt})};
}

}  // namespace

py::dict to_python(const EngineInfo& info) {
  py::dict fields;
  fields["device"] = info.device;
  fields["device_description"] = info.device_description;
  fields["family"] = info.family;
  fields["precision"] = info.precision;
  fields["dtype"] = info.dtype;
  fields["group_size"] = info.group_size;
  fields["bits_per_weight"] = info.bits_per_weight;
  fields["weight_bytes"] = info.weight_bytes;
  fields["kv_cache_dtype"] = info.kv_cache_dtype;
  fields["kv_cache_bytes"] = info.kv_cache_bytes;
  fields["scratch_bytes"] = info.scratch_bytes;
  fields["kv_cache_tokens"] = info.kv_cache_tokens;
  fields["max_context"] = info.max_context;
  fields["max_batch"] = info.max_batch;
  fields["vocab_size"] = info.vocab_size;
  fields["has_tokenizer"] = info.has_tokenizer;
  fields["prefill"] = info.prefill;
  fields["prefill_weight_bytes"] = info.prefill_weight_bytes;
  fields["eos_token_ids"] = py::tuple(py::cast(info.eos_token_ids));
  fields["default_temperature"] = info.default_temperature;
  fields["drafter"] = info.drafter;
  return fields;
}

void bind_engine(py::module_& module) {
  guard_masks_at_exit();
  bind_floats(module);
  bind_stream(module);
  py::class_<Engine, Owned<Engine>>(module, "Engine")
      .def(
          "stream_all",
          [](Engine& engine, const std::vector<Prompt>& prompts,
             const std::vector<SamplingParams>& params, bool read_at_end) {
            return engine.stream_all(prompts, params,
                                     read_at_end ? Reading::kAtTheEnd : Reading::kAsTheyCome);
          },
          Released())
      .def("tokenize", &Engine::tokenize, Released())
      .def(
          "detokenize",
          [](const Engine& engine, const TokenIds& ids, bool skip_special_tokens) {
            return engine.detokenize(ids, skip_special_tokens);
          },
          Released())
      .def(
          "tokenize_mixed",
          [](const Engine& engine, const std::string& text,
             const std::vector<std::pair<size_t, size_t>>& plain) {
            return engine.tokenize_mixed(text, plain);
          },
          Released())
      .def("token_bytes",
           [](const Engine& engine, int32_t id) {
             return py::bytes(without_gil([&] { return engine.token_bytes(id); }));
           })
      .def("stats",
           [](const Engine& engine) {
             return to_python(without_gil([&] { return engine.stats(); }));
           })
      .def("logits", &evaluate<&Engine::logits>)
      .def("score", &evaluate<&Engine::score>)
      .def("draft_logits",
           [](Engine& engine, const Prompt& prompt, const SamplingParams& params) {
             py::dict rows;
             for (const auto& [anchor, index, logits] :
                  without_gil([&] { return engine.draft_logits(prompt, params); })) {
               rows[py::make_tuple(anchor, index)] = logits;
             }
             return rows;
           })
      .def("info", [](const Engine& engine) { return to_python(engine.info()); })
      .def("close", &Engine::close, Released());
  module.def("load", &load_engine);
}

}  // namespace warpfuse
