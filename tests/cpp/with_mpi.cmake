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
  # Or each file would compile the whole library again.
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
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

mpi_program(host_test collectives_test.cpp messages_test.cpp arguments_test.cpp islands_test.cpp mpi_main.cpp)
target_link_libraries(host_test PRIVATE GTest::gtest)
mpi_test(host_test * 1 2 3 5)
islands_test(host_test "a;b;a;c;b" "-Arguments.*")
islands_test(host_test "a;b" "Islands.*" START_MPI_WITHOUT_THREADS=1)

# Debian 12 has Kokkos only as a part of Trilinos.
find_path(TRILINOS_HEADERS Kokkos_Core.hpp PATH_SUFFIXES trilinos)
find_library(TRILINOS_KOKKOS trilinos_kokkoscore)
if(TRILINOS_HEADERS AND TRILINOS_KOKKOS)
  mpi_program(kokkos_test kokkos_test.cpp mpi_main.cpp)
  target_compile_options(kokkos_test PRIVATE -O0)
  target_include_directories(kokkos_test SYSTEM PRIVATE ${TRILINOS_HEADERS})
  target_link_libraries(kokkos_test PRIVATE GTest::gtest ${TRILINOS_KOKKOS})
  mpi_test(kokkos_test * 3)
else()
  message(WARNING "Skipping the Kokkos test: it is not installed (on Debian or Ubuntu, libtrilinos-kokkos-dev)")
endif()

mpi_program(halo_exchange ${PROJECT_SOURCE_DIR}/examples/halo_exchange.cpp)
target_compile_options(halo_exchange PRIVATE -O0)
mpi_test(halo_exchange * 3)
mpi_program(beside_mpi ${PROJECT_SOURCE_DIR}/benchmarks/beside_mpi.cpp)
target_compile_options(beside_mpi PRIVATE -O3)
set_target_properties(beside_mpi PROPERTIES EXCLUDE_FROM_ALL ON) # a benchmark, which `make lint` compiles

if(NOT CUDAToolkit_FOUND)
  message(WARNING "Skipping the tests of the GPU's host code: they need CUDA's headers")
  return()
endif()

# The same tests run on the stand-in for CUDA and on a GPU.
function(gpu_suite name)
  mpi_program(${name} collectives_test.cpp gpu_test.cpp gpu_islands_test.cpp gpu_status_test.cpp gpu_suspension_test.cpp
              one_process_test.cpp mpi_main.cpp ${ARGN})
  target_link_libraries(${name} PRIVATE GTest::gtest ${CMAKE_DL_LIBS})
  target_include_directories(${name} SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_definitions(${name} PRIVATE YALI_TEST_ON_GPU)
endfunction()

gpu_suite(fake_gpu_test fake_cuda/streams.cpp fake_cuda/memory.cpp fake_cuda/kernels.cpp fake_cuda/host_test.cpp
          fake_cuda/batch_test.cpp fake_cuda/nccl.cpp)
target_compile_definitions(fake_gpu_test PRIVATE YALI_FAKE_CUDA)
mpi_test(fake_gpu_test OneProcess.* 1)
mpi_test(fake_gpu_test -OneProcess.*:*ManagementLibrary* 2 3)
set(across "Views.*:Subgroups.*:GpuIslands.*:GpuMessages.Sendrecv*:GpuMessages.ABatch*")
set(on_nccl NCCL_MULTI_RANK_GPU_ENABLE=1)
islands_test(fake_gpu_test "a;b;a" "Collectives/0*:Suspension.*:${across}" ${on_nccl})
islands_test(fake_gpu_test "a;a;b;b" "Collectives/3.*Reduce*:GpuIslands.*:Suspension.*" ${on_nccl} YALI_FIXED_ORDER=1)
islands_test(fake_gpu_test "a;b;b;c" "Collectives/0*:GpuMessages.Sendrecv*" YALI_FIXED_ORDER=1) # through the host

if(YALI_GPU_TESTS)
  gpu_suite(gpu_test device_test.cu)
  target_link_libraries(gpu_test PRIVATE kernels)
  mpi_test(gpu_test OneProcess.* 1)
  mpi_test(gpu_test -OneProcess.* 2 3 8)
  islands_test(gpu_test "a;b;a" "Collectives*:${across}")
  islands_test(gpu_test "a;a;b;b" "Collectives*:${across}" YALI_FIXED_ORDER=1)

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
