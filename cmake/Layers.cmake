# Compiler settings, and the function that declares one layer of the engine.

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# A target's files compile as one, in half the time, so their private names must differ.
option(CMAKE_UNITY_BUILD "Compile each layer as one file" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Werror=switch;-Wno-missing-field-initializers>")

# The fuzzer is steered by the edges that an input takes, and reports the lines that it covers.
if(WARPFUSE_FUZZ)
  set(WARPFUSE_SANITIZE address,undefined,fuzzer-no-link)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_compile_options(-fprofile-instr-generate -fcoverage-mapping)
  add_link_options(-fprofile-instr-generate)
  # Clang alone warns of the NFC tables' braces, and of libstdc++'s own stable_sort.
  add_compile_options(-Wno-missing-braces -Wno-deprecated-declarations)
endif()

if(WARPFUSE_SANITIZE)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${WARPFUSE_SANITIZE};-fno-sanitize-recover=all>"
    "$<$<COMPILE_LANGUAGE:CXX>:-fno-omit-frame-pointer;-g1>")
  add_link_options(-fsanitize=${WARPFUSE_SANITIZE})
endif()

# warpfuse_layer(NAME SOURCES ... [USES layer ...] [LINKS library ...]) defines warpfuse_NAME.
function(warpfuse_layer name)
  cmake_parse_arguments(ARG "" "" "SOURCES;USES;LINKS" ${ARGN})
  list(TRANSFORM ARG_USES PREPEND warpfuse_)
  add_library(warpfuse_${name} STATIC ${ARG_SOURCES})
  target_include_directories(warpfuse_${name} PUBLIC
    ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/engine ${PROJECT_SOURCE_DIR})
  target_link_libraries(warpfuse_${name} PUBLIC ${ARG_USES} ${ARG_LINKS})
endfunction()
