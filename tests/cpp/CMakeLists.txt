find_package(GTest)
if(NOT GTest_FOUND)
  message(WARNING "Skipping the C++ tests: GoogleTest is not installed (on Debian or Ubuntu, libgtest-dev)")
  return()
endif()
include(GoogleTest)

function(yali_test source)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE yali::yali GTest::gtest_main)
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra> ${ARGN})
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 300)
endfunction()

yali_test(plan_test.cpp -O2)
yali_test(held_streams_test.cpp -O0)
yali_test(ordering_test.cpp -O0)
yali_test(stragglers_test.cpp -O1)

add_executable(many_ranks ${PROJECT_SOURCE_DIR}/benchmarks/many_ranks.cpp)
target_link_libraries(many_ranks PRIVATE yali::yali)
target_compile_options(many_ranks PRIVATE -O1 -Wall -Wextra)
add_test(NAME ManyRanks.ARanksMessagesDoNotGrowWithTheMachines COMMAND many_ranks 273 1024)

yali_test(reduce_test.cpp -O3 -ffast-math)
target_link_options(reduce_test PRIVATE -ffast-math)

# Older sanitizers crash under the wider address randomisation of newer kernels.
find_program(SETARCH setarch)
execute_process(COMMAND ${SETARCH} -R true RESULT_VARIABLE cannot_fix_addresses ERROR_QUIET)
foreach(test IN ITEMS protocol_test direct_test handle_cache_test)
  # GCC warns that the sanitizer ignores fences. The only ones here wake sleepers, and order no data.
  yali_test(${test}.cpp -O1 -g -fsanitize=thread $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
  target_link_options(${test} PRIVATE -fsanitize=thread)
  if(NOT cannot_fix_addresses)
    set_target_properties(${test} PROPERTIES CROSSCOMPILING_EMULATOR "${SETARCH};-R")
  endif()
endforeach()

find_package(CUDAToolkit QUIET)
if(EXISTS /dev/nvidiactl AND CUDAToolkit_FOUND)
  set(has_gpu ON)
endif()
option(YALI_GPU_TESTS "Compile the kernels, which takes minutes, and the tests that need a GPU" ${has_gpu})
if(YALI_GPU_TESTS)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES 80) # with its PTX, this runs on every later GPU
  endif()
  enable_language(CUDA)
  add_library(kernels OBJECT kernels.cu)
  target_link_libraries(kernels PUBLIC yali::yali CUDA::cudart_static)
  # tests/test_ptx.py reads the PTX that this keeps.
  target_compile_options(kernels PRIVATE --use_fast_math --keep --keep-dir=${CMAKE_CURRENT_BINARY_DIR})
  yali_test(kernel_test.cpp -O1)
  target_link_libraries(kernel_test PRIVATE kernels)
else()
  add_test(NAME Kernels COMMAND ${CMAKE_COMMAND} -E echo "needs a CUDA GPU, and -DYALI_GPU_TESTS=ON")
  set_tests_properties(Kernels PROPERTIES SKIP_REGULAR_EXPRESSION "needs a CUDA GPU")
endif()

add_test(NAME Package.AnotherProjectBuildsAgainstAnInstalledCopy
         COMMAND ${CMAKE_COMMAND} -DYALI_BUILD=${PROJECT_BINARY_DIR} -P ${CMAKE_CURRENT_SOURCE_DIR}/consumer/check.cmake)

add_test(NAME CompileError.NamesEachWrongType
         COMMAND ${CMAKE_COMMAND} -DCOMPILER=${CMAKE_CXX_COMPILER} -DINCLUDE=${PROJECT_SOURCE_DIR}/csrc/include
                 -P ${CMAKE_CURRENT_SOURCE_DIR}/wrong_types.cmake)

add_subdirectory(nccl)
include(with_mpi.cmake)
