# Defines Threads::Threads, warpfuse_json and warpfuse_pcre2.

find_package(Threads REQUIRED)
add_library(warpfuse_json INTERFACE)
add_library(warpfuse_pcre2 INTERFACE)
target_link_libraries(warpfuse_pcre2 INTERFACE libpcre2-8.a)
