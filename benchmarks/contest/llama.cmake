# Read at the start of llama-cpp-python's build.

# The package forces this library on and never loads it.
set(LLAMA_BUILD_COMMON OFF)

# GCC 12 takes `_tile_loadconfig` to read 8 bytes of its 64, so it drops the tiles' shapes, and the
# first product of quantized weights on AMX is an illegal instruction.
set(amx "${PROJECT_SOURCE_DIR}/vendor/llama.cpp/ggml/src/ggml-cpu/amx/mmq.cpp")
file(READ "${amx}" code)
string(REPLACE "_tile_loadconfig(&tc)" [[asm volatile("ldtilecfg %0" : : "m"(tc))]] code "${code}")
file(WRITE "${amx}" "${code}")
