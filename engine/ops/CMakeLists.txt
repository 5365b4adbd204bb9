warpfuse_layer(ops
  SOURCES
    attention.cpp
    attention_backward.cpp
    head_cache.cpp
    linear.cpp
    rows.cpp
    shared_pool.cpp
    weights.cpp
  USES cpu)
