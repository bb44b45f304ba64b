# Run with -P: writes a C file that defines sf_build_id, a digest of the library's sources.

file(GLOB_RECURSE files ${ROOT}/src/* ${ROOT}/include/*)
foreach(path IN LISTS files)
  file(SHA256 ${path} digest)
  string(APPEND digests ${digest})
endforeach()
string(SHA256 id "${digests}")
file(WRITE ${OUTPUT} "const char sf_build_id[65] = \"${id}\";\n")
