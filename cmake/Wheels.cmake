# Finds files of pip's build requirements.

# Sets RESULT to the file of the installed DISTRIBUTION whose path ends in SUFFIX. It is empty if
# there is none, and in a build that pip does not drive. It is not cached, because pip makes a new
# environment for each build.
function(warpfuse_find_in_wheel result distribution suffix)
  set(path "")
  if(SKBUILD)
    execute_process(
      COMMAND ${Python_EXECUTABLE} -c [[
import importlib.metadata, os, sys
files = importlib.metadata.files(sys.argv[1])
print(os.path.realpath(next(file for file in files if file.match(sys.argv[2])).locate()))
]] ${distribution} ${suffix}
      OUTPUT_VARIABLE path OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  endif()
  set(${result} "${path}" PARENT_SCOPE)
endfunction()
