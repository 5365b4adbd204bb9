# The installable library and its CMake package.
#
# libwarpfuse.so holds every layer, and the CUDA runtime too, so its users need nothing else to link.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

add_library(warpfuse SHARED $<TARGET_OBJECTS:warpfuse_runtime>)
add_library(warpfuse::warpfuse ALIAS warpfuse)
target_link_libraries(warpfuse PRIVATE warpfuse_runtime)
target_link_options(warpfuse PRIVATE LINKER:--exclude-libs,ALL)
target_compile_features(warpfuse PUBLIC cxx_std_20)
target_include_directories(warpfuse PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
set_target_properties(warpfuse PROPERTIES
  LINKER_LANGUAGE CXX
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/warpfuse)
write_basic_package_version_file(warpfuse-config-version.cmake COMPATIBILITY SameMajorVersion)

install(TARGETS warpfuse EXPORT warpfuse-config INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS warpfuse-cli)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/warpfuse TYPE INCLUDE)
install(EXPORT warpfuse-config NAMESPACE warpfuse:: DESTINATION ${package_folder})
install(FILES ${PROJECT_BINARY_DIR}/warpfuse-config-version.cmake DESTINATION ${package_folder})
