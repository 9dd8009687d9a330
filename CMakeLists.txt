cmake_minimum_required(VERSION 3.20)
project(spola LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP REQUIRED)

file(GLOB PRODUCTS csrc/kernels/*.cpp csrc/products/*.cpp)
file(GLOB LAYERS csrc/layers/*.cpp csrc/quantised/*.cpp)
nanobind_add_module(_core NOMINSIZE csrc/python/module.cpp csrc/python/training.cpp csrc/decode/decode.cpp ${PRODUCTS} ${LAYERS})
target_include_directories(_core PRIVATE csrc)
# Results must have the same bits on every processor, so no multiply and add are fused. Integer reductions wrap around.
target_compile_options(_core PRIVATE -ffp-contract=off -fwrapv -Wall -Wextra)
# A square root that may set errno does not vectorise.
target_compile_options(_core PRIVATE -fno-math-errno)
# GCC would otherwise merge the passes over a block, which then no longer vectorise.
target_compile_options(_core PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-loop-unroll-and-jam -fno-tree-loop-distribute-patterns>)
target_link_libraries(_core PRIVATE OpenMP::OpenMP_CXX)
# Their loops are vectorised and unrolled by hand, so a higher level only takes longer.
set_source_files_properties(${PRODUCTS} csrc/python/training.cpp PROPERTIES COMPILE_OPTIONS -O2)
# Nobody reads the floating-point flags, and a choice between two results vectorises only if both may be computed.
set_source_files_properties(${LAYERS} PROPERTIES COMPILE_OPTIONS -fno-trapping-math)
install(TARGETS _core LIBRARY DESTINATION spola)
