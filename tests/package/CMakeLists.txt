add_test(NAME Package.ChoosesNvccAndGpuTargets
  COMMAND ${CMAKE_COMMAND} -P ${CMAKE_CURRENT_SOURCE_DIR}/cuda_choices.cmake)

if(WARPFUSE_SANITIZE)
  return()  # a sanitized library loads only into a sanitized program
endif()

# Installs the library, then builds and runs a program that finds it as any user would.
set(prefix ${CMAKE_CURRENT_BINARY_DIR}/prefix)
add_test(NAME Package.Installs
  COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${prefix})
add_test(NAME Package.ServesAnOutsideProject
  COMMAND ${CMAKE_CTEST_COMMAND}
    --build-and-test ${CMAKE_CURRENT_SOURCE_DIR}/consumer ${CMAKE_CURRENT_BINARY_DIR}/consumer
    --build-generator ${CMAKE_GENERATOR} --build-makeprogram ${CMAKE_MAKE_PROGRAM}
    --build-options -DCMAKE_PREFIX_PATH=${prefix} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}
    --test-command consumer)
set_tests_properties(Package.Installs PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(Package.ServesAnOutsideProject PROPERTIES FIXTURES_REQUIRED installed)
