cmake_minimum_required(VERSION 3.24)
project(hrnfast LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS csrc/*.cpp)
pybind11_add_module(_C NO_EXTRAS ${sources})
target_link_libraries(_C PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _C LIBRARY DESTINATION .)
