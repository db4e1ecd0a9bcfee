# The header-only C++ library and its tests. The PyTorch extension is built by setup.py.
cmake_minimum_required(VERSION 3.25)
project(yali LANGUAGES CXX)

find_package(Threads REQUIRED)

add_library(yali INTERFACE)
add_library(yali::yali ALIAS yali)
target_include_directories(yali INTERFACE ${PROJECT_SOURCE_DIR}/csrc/include)
target_compile_features(yali INTERFACE cxx_std_20)
target_link_libraries(yali INTERFACE Threads::Threads)

option(YALI_TESTS "Build the C++ tests" OFF)
if(YALI_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
