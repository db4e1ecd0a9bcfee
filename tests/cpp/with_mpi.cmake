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
endfunction()

function(mpi_test name)
  foreach(ranks IN LISTS ARGN)
    add_test(NAME ${name}.${ranks}_ranks
             COMMAND ${MPIEXEC_EXECUTABLE} --allow-run-as-root --oversubscribe -n ${ranks} $<TARGET_FILE:${name}>)
    set_tests_properties(${name}.${ranks}_ranks PROPERTIES TIMEOUT 300 SKIP_REGULAR_EXPRESSION "needs a CUDA GPU")
  endforeach()
endfunction()

mpi_program(host_test mpi_main.cpp collectives_test.cpp messages_test.cpp arguments_test.cpp)
target_link_libraries(host_test PRIVATE GTest::gtest)
mpi_test(host_test 1 2 3 5)

# Debian 12 has Kokkos only as a part of Trilinos.
find_path(TRILINOS_HEADERS Kokkos_Core.hpp PATH_SUFFIXES trilinos)
find_library(TRILINOS_KOKKOS trilinos_kokkoscore)
if(TRILINOS_HEADERS AND TRILINOS_KOKKOS)
  mpi_program(kokkos_test mpi_main.cpp kokkos_test.cpp)
  target_include_directories(kokkos_test SYSTEM PRIVATE ${TRILINOS_HEADERS})
  target_link_libraries(kokkos_test PRIVATE GTest::gtest ${TRILINOS_KOKKOS})
  mpi_test(kokkos_test 3)
else()
  message(WARNING "Skipping the Kokkos test: it is not installed (on Debian or Ubuntu, libtrilinos-kokkos-dev)")
endif()

mpi_program(halo_exchange ${PROJECT_SOURCE_DIR}/examples/halo_exchange.cpp)
mpi_test(halo_exchange 3)
mpi_program(beside_mpi ${PROJECT_SOURCE_DIR}/benchmarks/beside_mpi.cpp)
target_compile_options(beside_mpi PRIVATE -O3)

if(CMAKE_CUDA_COMPILER)
  # The kernels take most of a minute to compile, so these programs share one file of them and use g++ for the rest.
  find_package(CUDAToolkit REQUIRED)
  add_library(kernels OBJECT ${PROJECT_SOURCE_DIR}/csrc/torch/kernels.cu)
  target_link_libraries(kernels PUBLIC yali::yali CUDA::cudart_static)

  mpi_program(gpu_test mpi_main.cpp collectives_test.cpp gpu_test.cpp)
  target_compile_definitions(gpu_test PRIVATE YALI_TEST_ON_GPU)
  target_link_libraries(gpu_test PRIVATE GTest::gtest kernels)
  mpi_test(gpu_test 2 3 8)

  yali_test(one_process_test.cpp -O2)
  target_link_libraries(one_process_test PRIVATE kernels)

  foreach(example IN ITEMS one_process mpi_allreduce)
    set_source_files_properties(${PROJECT_SOURCE_DIR}/examples/${example}.cu PROPERTIES LANGUAGE CXX)
    mpi_program(${example} ${PROJECT_SOURCE_DIR}/examples/${example}.cu)
    target_link_libraries(${example} PRIVATE kernels)
  endforeach()
  mpi_test(one_process 1)
  mpi_test(mpi_allreduce 2)
endif()
