file(GLOB sources CONFIGURE_DEPENDS *.cpp)
warpfuse_layer(core SOURCES ${sources} LINKS Threads::Threads warpfuse_json)
