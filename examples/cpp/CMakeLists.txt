cmake_minimum_required(VERSION 3.25)
project(generate LANGUAGES CXX)

find_package(warpfuse 0.1 CONFIG REQUIRED)
add_executable(generate main.cpp)
target_link_libraries(generate PRIVATE warpfuse::warpfuse)
