find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir
  OUTPUT_VARIABLE pybind11_folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(pybind11 3 CONFIG QUIET HINTS ${pybind11_folder})
if(NOT pybind11_FOUND)
  message(FATAL_ERROR "pybind11 3 was not found. Install it with\n"
                      "  ${Python_EXECUTABLE} -m pip install 'pybind11>=3'\n")
endif()

set(package ${PROJECT_BINARY_DIR}/python/warpfuse)

# Conversions gain nothing from link-time optimisation or from -O3, and compile faster without.
pybind11_add_module(_native NO_EXTRAS
  calibration.cpp commands.cpp dlpack.cpp doorbell.cpp engine.cpp gpu_ops.cpp host.cpp module.cpp
  ops.cpp options.cpp python_mask.cpp tokenizer.cpp)
target_compile_options(_native PRIVATE -O1)
target_link_libraries(_native PRIVATE warpfuse_calibration warpfuse_cli warpfuse_gpu_ops)
# Our copies of PCRE2 and of the CUDA runtime must not meet those of other modules, such as torch.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})

# The build tree holds the whole package, so that PYTHONPATH=<build>/python works.
add_custom_target(python_package ALL
  COMMAND ${CMAKE_COMMAND} -E copy_directory ${PROJECT_SOURCE_DIR}/python/warpfuse ${package}
  COMMENT "Gathering the Python package in ${package}"
  VERBATIM)
add_dependencies(python_package _native warpfuse-cli)

install(TARGETS _native DESTINATION warpfuse COMPONENT python EXCLUDE_FROM_ALL)
if(SKBUILD)  # pip puts a wheel's scripts on the PATH
  install(TARGETS warpfuse-cli DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT python EXCLUDE_FROM_ALL)
endif()
