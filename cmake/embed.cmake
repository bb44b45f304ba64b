# Turns text files into C strings. Included, it defines sf_embed; run with -P, it converts one file.

if(CMAKE_SCRIPT_MODE_FILE)
  file(READ ${INPUT} bytes HEX)
  string(REGEX REPLACE "(..)" "'\\\\x\\1'," bytes "${bytes}")
  file(WRITE ${OUTPUT} "const char ${SYMBOL}[] = {${bytes}0};\n")
  return()
endif()

# Declares `const char sf_embedded_<name>_<extension>[]` in embedded.h for each file.
function(sf_embed out_sources)
  set(folder ${PROJECT_BINARY_DIR}/embedded)
  foreach(input IN LISTS ARGN)
    get_filename_component(name ${input} NAME)
    string(MAKE_C_IDENTIFIER sf_embedded_${name} symbol)
    string(APPEND declarations "extern const char ${symbol}[];\n")
    list(APPEND sources ${folder}/${symbol}.c)
    add_custom_command(
      OUTPUT ${folder}/${symbol}.c
      COMMAND ${CMAKE_COMMAND} -DINPUT=${input} -DOUTPUT=${folder}/${symbol}.c -DSYMBOL=${symbol}
              -P ${CMAKE_CURRENT_FUNCTION_LIST_FILE}
      DEPENDS ${input} ${CMAKE_CURRENT_FUNCTION_LIST_FILE}
      VERBATIM)
  endforeach()
  file(CONFIGURE OUTPUT ${folder}/embedded.h CONTENT "#pragma once\n${declarations}")
  set(${out_sources} ${sources} PARENT_SCOPE)
endfunction()
