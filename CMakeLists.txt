# The header-only C++ library, the stand-in for NCCL and their tests. The PyTorch extension is built by setup.py.
cmake_minimum_required(VERSION 3.25)
project(yali LANGUAGES CXX)

include(GNUInstallDirs)
find_package(Threads REQUIRED)

add_library(yali INTERFACE)
add_library(yali::yali ALIAS yali)
target_include_directories(yali INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/csrc/include>
                                          $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(yali INTERFACE cxx_std_20)
target_compile_options(yali INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)
target_link_libraries(yali INTERFACE Threads::Threads)

set(package_folder ${CMAKE_INSTALL_DATADIR}/cmake/yali)
install(DIRECTORY csrc/include/yali TYPE INCLUDE)
install(TARGETS yali EXPORT yali-targets)
install(EXPORT yali-targets NAMESPACE yali:: DESTINATION ${package_folder})
install(FILES cmake/yali-config.cmake DESTINATION ${package_folder})

option(YALI_NCCL "Build and install the stand-in for NCCL, which needs nvcc" OFF)
option(YALI_TESTS "Build the C++ tests, examples and benchmark" OFF)
if(YALI_NCCL OR YALI_TESTS)
  add_subdirectory(csrc/nccl)
endif()
if(YALI_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
