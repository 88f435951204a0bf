# cmake -S examples/tensorrt -B build/classify -DTENSORRT_ROOT=/path/to/TensorRT && cmake --build build/classify
cmake_minimum_required(VERSION 3.24)
project(classify CXX)

find_path(TENSORRT_INCLUDE NvInferRuntime.h HINTS ${TENSORRT_ROOT} PATH_SUFFIXES include)
if(NOT TENSORRT_INCLUDE)
  message(WARNING "Nothing to build without TensorRT's headers: pass -DTENSORRT_ROOT=...")
  return()
endif()
find_library(TENSORRT_LIBRARY NAMES nvinfer tensorrt_rtx HINTS ${TENSORRT_ROOT} PATH_SUFFIXES lib REQUIRED)
# Only CUDA's runtime is needed, and not its compiler.
find_path(CUDA_INCLUDE cuda_runtime_api.h HINTS ${CUDA_ROOT} /usr/local/cuda PATH_SUFFIXES include REQUIRED)
find_library(CUDA_LIBRARY cudart HINTS ${CUDA_ROOT} /usr/local/cuda PATH_SUFFIXES lib64 lib REQUIRED)

add_executable(classify classify.cpp)
target_compile_features(classify PRIVATE cxx_std_17)
target_include_directories(classify SYSTEM PRIVATE ${TENSORRT_INCLUDE} ${CUDA_INCLUDE})
target_link_libraries(classify PRIVATE ${TENSORRT_LIBRARY} ${CUDA_LIBRARY})
