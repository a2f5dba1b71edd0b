# Included in llama.cpp's build, which is configured at -O0. This gives its usual -O3 back to what runs
# for each token: ggml, the batch, graph, cache and sampling code, and the server's loop. The rest loads
# models and parses options, and is most of the build's time.
function(optimise target folder)
    list(TRANSFORM ARGN REPLACE ".+" "${CMAKE_SOURCE_DIR}/${folder}/\\0.cpp" OUTPUT_VARIABLE files)
    set_source_files_properties(${files} TARGET_DIRECTORY ${target} PROPERTIES COMPILE_OPTIONS -O3)
endfunction()

function(optimise_timed_code)
    foreach(target ggml ggml-base ggml-cpu)
        target_compile_options(${target} PRIVATE -O3)
    endforeach()
    optimise(llama src llama llama-batch llama-context llama-graph llama-hparams llama-impl llama-kv-cache
        llama-memory llama-sampler)
    optimise(llama-common common sampling)
    optimise(server-context tools/server server-context server-queue server-slot-sched)
endfunction()

cmake_language(DEFER CALL optimise_timed_code)

# GCC 12's _tile_loadconfig claims to read only 8 of its 64 bytes, so the compiler drops the rest and AMX faults.
function(mend_amx)
    set(header "${CMAKE_BINARY_DIR}/whole_tile_config.h")
    file(CONFIGURE OUTPUT "${header}" CONTENT [[
#ifdef __AMX_TILE__
#include <immintrin.h>
#define _tile_loadconfig(config) __asm__ volatile("ldtilecfg %0" ::"m"(*(config)))
#endif
]])
    set_source_files_properties("${CMAKE_SOURCE_DIR}/ggml/src/ggml-cpu/amx/mmq.cpp" TARGET_DIRECTORY ggml-cpu
        PROPERTIES COMPILE_OPTIONS "-include;${header}")
endfunction()

cmake_language(DEFER CALL mend_amx)
