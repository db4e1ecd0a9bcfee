# The tests, examples and benchmark that run under mpirun.
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI COMPONENTS CXX)
if(NOT MPI_FOUND)
  message(WARNING "Skipping the MPI tests: Open MPI is not installed (on Debian or Ubuntu, libopenmpi-dev)")
  return()
endif()

function(mpi_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE yali::yali MPI::MPI_CXX)
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1 -Wall -Wextra>)
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON) # or each file would compile the whole library again
endfunction()

function(mpi_test name filter)
  foreach(ranks IN LISTS ARGN)
    add_test(NAME ${name}.${ranks}_ranks
             COMMAND ${MPIEXEC_EXECUTABLE} --allow-run-as-root --oversubscribe -n ${ranks} $<TARGET_FILE:${name}>
                     --gtest_filter=${filter})
    set_tests_properties(${name}.${ranks}_ranks PROPERTIES TIMEOUT 300 SKIP_REGULAR_EXPRESSION "needs a CUDA GPU"
                                                           RUN_SERIAL ON)
  endforeach()
endfunction()

# One rank for each label, which names its island.
function(islands_test name labels filter)
  set(command ${MPIEXEC_EXECUTABLE} --allow-run-as-root --oversubscribe)
  foreach(label IN LISTS labels)
    list(APPEND command -n 1 env YALI_ISLAND=${label} ${ARGN} $<TARGET_FILE:${name}> --gtest_filter=${filter} :)
  endforeach()
  list(POP_BACK command)
  list(JOIN labels "" layout)
  add_test(NAME ${name}.islands_${layout} COMMAND ${command})
  set_tests_properties(${name}.islands_${layout} PROPERTIES TIMEOUT 300 SKIP_REGULAR_EXPRESSION "needs a CUDA GPU"
                                                            RUN_SERIAL ON)
endfunction()

add_library(mpi_main OBJECT mpi_main.cpp)
target_link_libraries(mpi_main PUBLIC yali::yali MPI::MPI_CXX GTest::gtest)
target_compile_options(mpi_main PRIVATE -O1 -Wall -Wextra)

mpi_program(host_test collectives_test.cpp messages_test.cpp arguments_test.cpp islands_test.cpp)
target_link_libraries(host_test PRIVATE mpi_main)
mpi_test(host_test * 1 2 3 5)
islands_test(host_test "a;b;a;c;b" "-Arguments.*")
islands_test(host_test "a;b" "Islands.*" START_MPI_WITHOUT_THREADS=1)

# Debian 12 has Kokkos only as a part of Trilinos.
find_path(TRILINOS_HEADERS Kokkos_Core.hpp PATH_SUFFIXES trilinos)
find_library(TRILINOS_KOKKOS trilinos_kokkoscore)
if(TRILINOS_HEADERS AND TRILINOS_KOKKOS)
  mpi_program(kokkos_test kokkos_test.cpp)
  target_include_directories(kokkos_test SYSTEM PRIVATE ${TRILINOS_HEADERS})
  target_link_libraries(kokkos_test PRIVATE mpi_main ${TRILINOS_KOKKOS})
  mpi_test(kokkos_test * 3)
else()
  message(WARNING "Skipping the Kokkos test: it is not installed (on Debian or Ubuntu, libtrilinos-kokkos-dev)")
endif()

mpi_program(halo_exchange ${PROJECT_SOURCE_DIR}/examples/halo_exchange.cpp)
mpi_test(halo_exchange * 3)
mpi_program(beside_mpi ${PROJECT_SOURCE_DIR}/benchmarks/beside_mpi.cpp)
target_compile_options(beside_mpi PRIVATE -O3)

if(NOT CUDAToolkit_FOUND)
  message(WARNING "Skipping the tests of the GPU's host code: they need CUDA's headers")
  return()
endif()

# The same tests run on the stand-in for CUDA and on a GPU.
add_library(gpu_suite OBJECT collectives_test.cpp gpu_test.cpp one_process_test.cpp)
target_link_libraries(gpu_suite PUBLIC mpi_main)
target_include_directories(gpu_suite SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_compile_definitions(gpu_suite PRIVATE YALI_TEST_ON_GPU)
target_compile_options(gpu_suite PRIVATE -O1 -Wall -Wextra)
set_target_properties(gpu_suite PROPERTIES UNITY_BUILD ON)

mpi_program(fake_gpu_test fake_cuda/streams.cpp fake_cuda/memory.cpp fake_cuda/kernels.cpp fake_cuda/host_test.cpp)
target_link_libraries(fake_gpu_test PRIVATE gpu_suite mpi_main ${CMAKE_DL_LIBS})
mpi_test(fake_gpu_test OneProcess.* 1)
mpi_test(fake_gpu_test -OneProcess.*:*ManagementLibrary* 2 3)

if(YALI_GPU_TESTS)
  mpi_program(gpu_test device_test.cu)
  set_target_properties(gpu_test PROPERTIES UNITY_BUILD OFF)
  target_link_libraries(gpu_test PRIVATE gpu_suite mpi_main kernels)
  mpi_test(gpu_test OneProcess.* 1)
  mpi_test(gpu_test -OneProcess.* 2 3 8)
  islands_test(gpu_test "a;b;a" "Collectives*:Views.*:Subgroups.*")

  foreach(example IN ITEMS one_process mpi_allreduce fused_epilogue)
    mpi_program(${example} ${PROJECT_SOURCE_DIR}/examples/${example}.cu)
    set_target_properties(${example} PROPERTIES UNITY_BUILD OFF)
    target_compile_definitions(${example} PRIVATE YALI_KERNELS_ELSEWHERE)
    target_link_libraries(${example} PRIVATE kernels)
  endforeach()
  mpi_test(one_process * 1)
  mpi_test(mpi_allreduce * 2)
  mpi_test(fused_epilogue * 3)
endif()
