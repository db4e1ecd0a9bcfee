# One suite on NCCL's interface. It runs on stand-ins for CUDA and NCCL, and on the real ones.
find_path(NCCL_HEADERS nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
if(NOT CUDAToolkit_FOUND OR NOT NCCL_HEADERS)
  message(WARNING "Skipping the tests of the stand-in for NCCL: they need CUDA's headers, and those of NCCL 2.28")
  return()
endif()
include_directories(SYSTEM ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_HEADERS})
add_compile_options(-Wall -Wextra)

function(nccl_suite name)
  add_executable(${name} calls_test.cpp communicators_test.cpp main.cpp)
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON)
  target_link_libraries(${name} PRIVATE yali::yali GTest::gtest ${CMAKE_DL_LIBS} ${ARGN})
endfunction()

add_library(fake_engine SHARED ${PROJECT_SOURCE_DIR}/csrc/nccl/engine.cpp ../fake_cuda/streams.cpp
                               ../fake_cuda/memory.cpp ../fake_cuda/kernels.cpp)
target_link_libraries(fake_engine PRIVATE yali::yali ${CMAKE_DL_LIBS})
set_target_properties(fake_engine PROPERTIES OUTPUT_NAME yali_engine UNITY_BUILD ON)
add_library(fake_nccl SHARED fake_nccl.cpp)
target_link_libraries(fake_nccl PRIVATE yali::yali)
set_target_properties(fake_nccl PROPERTIES OUTPUT_NAME nccl SOVERSION 2)

nccl_suite(fake_nccl_test fake_nccl fake_engine)
target_compile_definitions(fake_nccl_test PRIVATE YALI_FAKE_CUDA)
add_custom_target(preload_beside_fake_engine ALL COMMAND ${CMAKE_COMMAND} -E copy_if_different
                  $<TARGET_FILE:yali_preload> ${CMAKE_CURRENT_BINARY_DIR})
add_test(NAME fake_nccl_test COMMAND fake_nccl_test)
set_tests_properties(fake_nccl_test PROPERTIES TIMEOUT 300 ENVIRONMENT
                     "LD_PRELOAD=${CMAKE_CURRENT_BINARY_DIR}/libyali_preload.so;LD_LIBRARY_PATH=")

find_library(NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR})
if(YALI_GPU_TESTS AND NCCL_LIBRARY)
  nccl_suite(nccl_test ${NCCL_LIBRARY} CUDA::cudart)
  add_test(NAME nccl_test COMMAND yali run $<TARGET_FILE:nccl_test>)
  set_tests_properties(nccl_test PROPERTIES TIMEOUT 600 SKIP_REGULAR_EXPRESSION "needs a CUDA GPU" RUN_SERIAL ON)
endif()
