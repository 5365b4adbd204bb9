// The commands of warpfuse-cli, which the `warpfuse` command runs in its own process.
#include "cli/commands.h"

#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "bindings/gil.h"
#include "cli/console.h"
#include "runtime/deployment.h"

namespace py = pybind11;

namespace warpfuse {
namespace {

using cli::Arguments;
using cli::Command;

// `resolve` takes the names of a model and its adapter as bytes, and whether it is MODEL. It gives
// their paths likewise.
void resolve_models(Arguments& arguments, const py::function& resolve) {
  using Adapter = std::optional<std::string>;
  const auto replace = [&](std::string& model, Adapter& adapter, bool is_operand) {
    const py::object name = adapter ? py::object(py::bytes(*adapter)) : py::none();
    std::tie(model, adapter) =
        resolve(py::bytes(model), name, is_operand).cast<std::pair<std::string, Adapter>>();
  };
  if (!arguments.operands.empty()) replace(arguments.operands[0], arguments.engine.adapter, true);
  if (arguments.against_model) replace(*arguments.against_model, arguments.against_adapter, false);
  if (Adapter& drafter = arguments.engine.draft_model;
      drafter && !arguments.shape && arguments.engine.speculate != 0) {
    Adapter adapter;
    replace(*drafter, adapter, false);
    if (adapter) drafter = adapter;  // which is then refused
  }
}

// `constrain` takes the tokenizer and the engine's info, and gives SamplingParams with a mask.
void run_command(const Command& command, Arguments arguments, const py::function& constrain) {
  arguments.make_mask = [&](const Deployment& deployment) {
    const py::gil_scoped_acquire gil;
    const auto tokenizer = std::const_pointer_cast<Tokenizer>(deployment.tokenizer);
    return constrain(tokenizer, to_python(deployment.info)).cast<SamplingParams>().mask;
  };
  const WithoutGil released;
  command.run(arguments);
}

}  // namespace

void bind_commands(py::module_& module) {
  py::register_local_exception<cli::OutputClosed>(module, "OutputClosed");
  py::class_<Arguments>(module, "Arguments")
      .def_readonly("help", &Arguments::help)
      .def_readonly("python", &Arguments::python)
      .def("resolve_models", resolve_models);
  py::class_<Command>(module, "Command")
      .def_readonly("summary", &Command::summary)
      .def("parse", &Command::parse)
      .def("help", [](const Command& command) { return command.help("warpfuse"); })
      .def("run", run_command);
  py::dict by_name;
  for (const Command& command : cli::commands()) by_name[py::str(command.name)] = command;
  module.attr("COMMANDS") = by_name;
}

}  // namespace warpfuse
