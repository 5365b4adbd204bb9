add_test(NAME Package.ChoosesNvccAndGpuTargets
  COMMAND ${CMAKE_COMMAND} -P ${CMAKE_CURRENT_SOURCE_DIR}/cuda_choices.cmake)

if(WARPFUSE_SANITIZE)
  return()  # a sanitized library loads only into a sanitized program
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)

# Installs the library, then builds and runs examples/cpp, which finds it as any user would.
set(prefix ${CMAKE_CURRENT_BINARY_DIR}/prefix)
set(example ${CMAKE_CURRENT_BINARY_DIR}/example)
set(model ${CMAKE_CURRENT_BINARY_DIR}/model)

add_test(NAME Package.Installs
  COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${prefix})
set_tests_properties(Package.Installs PROPERTIES FIXTURES_SETUP installed)

add_test(NAME Package.BuildsTheExample
  COMMAND ${CMAKE_CTEST_COMMAND} --build-and-test ${PROJECT_SOURCE_DIR}/examples/cpp ${example}
    --build-generator ${CMAKE_GENERATOR} --build-makeprogram ${CMAKE_MAKE_PROGRAM}
    --build-options -DCMAKE_PREFIX_PATH=${prefix} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER})
set_tests_properties(Package.BuildsTheExample PROPERTIES
  FIXTURES_REQUIRED installed FIXTURES_SETUP example)

add_test(NAME Package.WritesAModel
  COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/write_model.py ${model})
set_tests_properties(Package.WritesAModel PROPERTIES FIXTURES_SETUP model)

add_test(NAME Package.ExampleGenerates COMMAND ${example}/generate ${model} a)
set_tests_properties(Package.ExampleGenerates PROPERTIES
  FIXTURES_REQUIRED "example;model" PASS_REGULAR_EXPRESSION "bb+\n40 tokens on ")

add_test(NAME Package.ExampleCatchesAnErrorByType COMMAND ${example}/generate no-such-folder a)
set_tests_properties(Package.ExampleCatchesAnErrorByType PROPERTIES
  FIXTURES_REQUIRED example PASS_REGULAR_EXPRESSION "^generate: [^\n]*no-such-folder")
