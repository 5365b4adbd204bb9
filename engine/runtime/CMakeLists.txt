warpfuse_layer(runtime
  SOURCES
    budget.cpp
    deployment.cpp
    engine.cpp
    generation_loop.cpp
    mask_workers.cpp
    masker.cpp
    option_table.cpp
    options.cpp
    output_text.cpp
    page_pool.cpp
    prefix_index.cpp
    prompt_pace.cpp
    recurrent_slot.cpp
    request.cpp
    scheduler.cpp
    sequence_state.cpp
    speculation/dflash_drafter.cpp
    speculation/draft_batch.cpp
    speculation/draft_policy.cpp
    speculation/drafter.cpp
    speculation/lookup.cpp
    speculation/lookup_drafter.cpp
    speculation/model_drafter.cpp
    speculation/mtp_drafter.cpp
    stream.cpp
    task.cpp
  USES text checkpoint cpu cuda
  LINKS Threads::Threads)
target_compile_definitions(warpfuse_runtime PRIVATE WARPFUSE_VERSION="${PROJECT_VERSION}")
