find_package(Python REQUIRED COMPONENTS Interpreter)

set(nfc_tables ${CMAKE_CURRENT_BINARY_DIR}/nfc_tables.cpp)
add_custom_command(
  OUTPUT ${nfc_tables}
  COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/write_nfc_tables.py ${nfc_tables}
  DEPENDS write_nfc_tables.py
  VERBATIM)

warpfuse_layer(text
  SOURCES
    added_tokens.cpp
    bpe.cpp
    decoder.cpp
    detokenizer.cpp
    nfc.cpp
    normalizer.cpp
    oniguruma.cpp
    pattern.cpp
    post_processor.cpp
    pre_tokenizer.cpp
    stop_strings.cpp
    token_entries.cpp
    tokenizer.cpp
    tokenizer_file.cpp
    vocabulary.cpp
    ${nfc_tables}
  USES core
  LINKS warpfuse_json warpfuse_pcre2)
